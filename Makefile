PYTHON ?= python3
PROMPT ?= Explain in two sentences what a job queue is for.
PROMPTS ?= ../shared/data/mt-bench/question.jsonl
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e

# The prompt reaches the command through the environment, so that no shell reads it.
override PROMPT := $(value PROMPT)
export PROMPT

.PHONY: run test lint chaos soak bench

run: .venv/.worker
	@$(BIN)/lmworker run $(ARGS) -- "$$PROMPT"

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.dev
	$(BIN)/python -m tests.long.chaos $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.long.soak $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks --prompts "$(PROMPTS)" $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing lmworker[$*] into .venv; the first time takes a few minutes." >&2
	@$(INSTALL) ".[$*]"
	@touch $@
