PYTHON ?= python3
PROMPT ?= Explain in two sentences what a job queue is for.
PROMPTS ?= ../shared/data/mt-bench/question.jsonl
GPU_PYTHON ?= 3.12
GPU_TESTS := tests/gpu --confcutdir tests/gpu
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e

# The prompt reaches the command through the environment, so that no shell reads it.
override PROMPT := $(value PROMPT)
export PROMPT

.PHONY: run test test-vllm lint chaos soak big-batch bench bench-fleet gpu-check gpu gpu-wheels

run: .venv/.worker
	@$(BIN)/lmworker run $(ARGS) -- "$$PROMPT"

test: .venv/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 3 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.dev
	$(BIN)/python -m tests.long.chaos $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.long.soak $(ARGS)

big-batch: .venv/.dev
	$(BIN)/python -m tests.long.batch

bench-fleet: .venv/.dev
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks --prompts "$(PROMPTS)" $(ARGS)

# The contract suite on a real vLLM. It also records the replies that `make test` replays.
test-vllm: .venv/.dev
	TEST_VLLM=$$($(BIN)/python -m benchmarks.peers) $(BIN)/pytest tests/engines -k vllm --timeout 1200 $(ARGS)

gpu-check: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(GPU_TESTS) -n 2 --dist worksteal $(ARGS)

# This takes the machine's own Python, with its CUDA build of torch, and any carried wheels.
gpu: export PYTHONPATH := src:build/gpu-packages
gpu:
	@if [ -d build/gpu-wheels ]; then $(PYTHON) -m pip install --quiet --no-index --no-deps \
		--upgrade --target build/gpu-packages build/gpu-wheels/*.whl; fi
	$(PYTHON) -m pytest $(GPU_TESTS) -m "not without_gpu"; tests=$$?; \
		$(PYTHON) -m benchmarks.gpu $(ARGS) && exit $$tests

gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON) \
		--platform manylinux2014_x86_64 --platform manylinux_2_31_x86_64 \
		--dest build/gpu-wheels -r tests/gpu/wheels.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing lmworker[$*] into .venv; the first time takes a few minutes." >&2
	@$(INSTALL) ".[$*]"
	@touch $@
