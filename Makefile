# Each target sets up what it needs in .venv. TORCH picks the build: make demo TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint pytest simulate soak bench gpu-test gpu-bench finetune

demo: .venv/.runtime
	@PYTHON=$(BIN)/python launch/demo.sh

test: lint pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: .venv/.dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m "not soak"

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation

soak: .venv/.dev
	$(BIN)/python -m tests.soak
	$(BIN)/python -m pytest --numprocesses=2 -m soak

bench: .venv/.dev .venv/peers
	$(BIN)/python -m benchmarks $(ONLY)

gpu-test: .venv/.dev
	$(BIN)/python -m pytest -m cuda

gpu-bench: .venv/.dev
	$(BIN)/python -m benchmarks gpu

finetune: .venv/.dev
	$(BIN)/python -m benchmarks.finetune

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@

# torchft comes without its dependencies, which would bring a second torch.
PEERS = $(shell $(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['bench'])")
.venv/peers: | .venv/.runtime
	$(BIN)/pip install --quiet --no-warn-conflicts --target $@.partial $(filter-out torchft%,$(PEERS))
	$(BIN)/pip install --quiet --no-deps --target $@.partial $(filter torchft%,$(PEERS))
	@mv $@.partial $@
