PYTHON ?= python3
PROMPT ?= Explain in two sentences what a job queue is for.
PROMPTS ?= benchmarks/prompts.jsonl
GPU_PYTHON ?= 3.12
GPU_UPLOAD_MIB ?= 64
GPU_SECONDS ?= 540
GPU_REPORTS ?= build/gpu-reports
GPU_MODELS ?= build/gpu-models
GPU_REHEARSED ?= gpu
GPU_TARGETS := gpu-kernels gpu-job gpu-bench gpu-embed gpu-adapters
override GPU_IMAGE := $(HOME)/.cache/lmworker-tools/gpu-image
BIN := .venv/bin
OLDEST := build/oldest
SLOW_TESTS := $(patsubst %,tests/models/test_%.py,native_kernels quantized_kernels quantization \
	image_families kinds_of_memory encoders adapters parity speculation startup images chat_output \
	real_models prompt_caches)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e

# The prompt reaches the command through the environment, so that no shell reads it.
override PROMPT := $(value PROMPT)
export PROMPT

.PHONY: run test test-kernels test-faults test-oldest test-clients test-vllm lint chaos soak big-batch
.PHONY: big-batch-api big-requests big-texts idle-streams models
.PHONY: bench bench-embed bench-fleet bench-gateway bench-host bench-limits bench-phases bench-quality bench-tenants
.PHONY: bench-adapters bench-affinity
.PHONY: gpu-check gpu $(GPU_TARGETS) gpu-wheels gpu-rehearsal gpu-image

run: .venv/.worker
	@$(BIN)/lmworker run $(ARGS) -- "$$PROMPT"

test: .venv/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 3 --dist loadfile $(addprefix --ignore ,$(SLOW_TESTS)) $(ARGS)

# The slower tests of models: those that compile many kernels, or load real or many models.
test-kernels: .venv/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 3 --dist loadfile $(SLOW_TESTS) $(ARGS)

# Outages, failovers and slow links. TEST_REDIS_SERVER names another server, such as valkey-server.
test-faults: .venv/.dev
	$(BIN)/pytest -n 4 tests/faults $(ARGS)

# The client's tests, on the oldest libraries that it supports, against workers from .venv.
test-oldest: .venv/.dev $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 --dist loadfile -p tests.oldest.plugin \
		--worker-python "$(CURDIR)/$(BIN)/python" @tests/oldest/tests.txt $(ARGS)

$(OLDEST)/.installed: pyproject.toml tests/oldest/requirements.txt
	@echo "Installing lmworker beside old libraries into $(OLDEST)." >&2
	@$(PYTHON) -m venv --clear $(OLDEST)
	@$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --no-compile \
		-r tests/oldest/requirements.txt -e ".[testing]"
	@touch $@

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
	$(BIN)/python -m tests.long.batch $(ARGS)

big-batch-api: .venv/.dev
	$(BIN)/python -m tests.long.batches_api $(ARGS)

big-requests: .venv/.dev
	$(BIN)/python -m tests.long.requests $(ARGS)

big-texts: .venv/.dev
	$(BIN)/python -m tests.long.large_texts $(ARGS)

idle-streams: .venv/.dev
	$(BIN)/python -m tests.long.idle $(ARGS)

# Tries a tiny model of every causal architecture, and writes the table in docs/models.md.
models: .venv/.dev
	$(BIN)/python -m tests.architectures $(ARGS)

test-clients: .venv/.dev
	$(BIN)/python -m tests.clients $(ARGS)

bench-fleet: .venv/.dev
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench-embed: .venv/.dev
	$(BIN)/python -m benchmarks.embedding $(ARGS)

bench-adapters: .venv/.dev
	$(BIN)/python -m benchmarks.adapters $(ARGS)

bench-affinity: .venv/.dev
	$(BIN)/python -m benchmarks.affinity $(ARGS)

bench-gateway: .venv/.dev
	$(BIN)/python -m benchmarks.gateway $(ARGS)

bench-tenants: .venv/.dev
	$(BIN)/python -m benchmarks.tenants $(ARGS)

bench-host: .venv/.dev
	$(BIN)/python -m benchmarks.host $(ARGS)

bench-limits: .venv/.dev
	$(BIN)/python -m benchmarks.limits

bench-phases: .venv/.dev
	$(BIN)/python -m benchmarks.phases $(ARGS)

# PROMPTS must have 2,048 tokens, as MT-Bench's question.jsonl does.
bench-quality: .venv/.bench
	$(BIN)/python -m benchmarks.quality "$(PROMPTS)" $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks --prompts "$(PROMPTS)" $(ARGS)

# The contract suite on a real vLLM. It also records the replies that `make test` replays.
test-vllm: .venv/.dev
	TEST_VLLM=$$($(BIN)/python -m benchmarks.peers) $(BIN)/pytest tests/engines -k vllm --timeout 1200 $(ARGS)

gpu-check: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/gpu --confcutdir tests/gpu -n 2 --dist worksteal $(ARGS)

# These take the machine's own Python, with its CUDA build of torch, and what gpu-wheels carried.
gpu:
	@$(MAKE) --no-print-directory --keep-going --jobs 1 $(GPU_TARGETS)

$(GPU_TARGETS): gpu-%:
	$(PYTHON) -m benchmarks.gpu $* --seconds $(GPU_SECONDS) \
		--reports "$(GPU_REPORTS)" --models "$(GPU_MODELS)" $(ARGS)

gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.carry pack --python $(GPU_PYTHON) --most-mib $(GPU_UPLOAD_MIB)

# `make gpu` on the CPU, with none of this machine's packages, programs, variables or time zones.
gpu-rehearsal: gpu-image gpu-wheels
	env -i HOME="$(GPU_IMAGE)/home" PATH="$(GPU_IMAGE)/bin" PYTHONTZPATH= \
		"$$(command -v $(MAKE))" --keep-going $(GPU_REHEARSED) PYTHON=python \
		GPU_SECONDS=$(GPU_SECONDS) GPU_REPORTS="$(GPU_REPORTS)" GPU_MODELS="$(GPU_MODELS)" \
		ARGS="--rehearse $(ARGS)"

# The rehearsal's stand-in for a bare GPU image. It is installed again only when its list changes.
gpu-image:
	@cmp -s tests/gpu/image.txt "$(GPU_IMAGE)/image.txt" || { \
		echo "Installing $(GPU_IMAGE); this takes 5 GB and a few minutes." >&2 && \
		rm -rf "$(GPU_IMAGE)" && \
		micromamba create -y -q -p "$(GPU_IMAGE)" -c conda-forge python=3.12.3 pip && \
		"$(GPU_IMAGE)/bin/python" -I -m pip install --quiet --root-user-action ignore \
			--no-deps --no-compile -r tests/gpu/image.txt && \
		cp tests/gpu/image.txt "$(GPU_IMAGE)/image.txt"; }

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing lmworker[$*] into .venv; the first time takes a few minutes." >&2
	@$(INSTALL) ".[$*]"
	@touch $@
