# Each target sets up what it needs in .venv. TORCH picks the build: make demo TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLDEST_TORCH := torch==2.11.0
OLDEST_TRANSFORMERS := transformers==5.17.0
PYTEST := -m pytest --numprocesses=2 --dist=worksteal -m "not soak"

.PHONY: demo quick test lint pytest pytest-experts test-oldest simulate soak families bench finetune
.PHONY: gpu-demo gpu-test gpu-bench wheels

demo: .venv/.runtime
	@PYTHON=$(BIN)/python launch/demo.sh

quick: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/python $(PYTEST) --quiet @tests/quick.txt

test: lint pytest pytest-experts

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: .venv/.dev
	$(BIN)/python $(PYTEST)

# The experts are what differs most between versions of transformers. The newer packages'
# pytest plugins do not load beside the older ones.
pytest-experts: .venv/.dev .venv/oldest-transformers
	PYTHONPATH=$(CURDIR)/.venv/oldest-transformers PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	$(BIN)/python -m pytest -m "not soak" tests/numerics/test_experts.py

# That torch is a CUDA build of several GB. ARGS go to pytest: make test-oldest ARGS="-k lora"
test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/python $(PYTEST) $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation

soak: .venv/.dev
	$(BIN)/python -m tests.soak.injected
	$(BIN)/python -m tests.soak.injected 0 2
	$(BIN)/python -m tests.soak.injected 1 1 2
	$(BIN)/python -m tests.soak.injected 1 2
	$(BIN)/python -m tests.soak.injected 100
	$(BIN)/python -m tests.soak.outside
	$(BIN)/python -m pytest --numprocesses=2 -m soak

# Checks every model type of transformers, or those in ONLY, and writes docs/families.md.
families: .venv/.dev
	$(BIN)/python -m tests.soak.families $(ONLY)

bench: .venv/.dev .venv/peers
	$(BIN)/python -m benchmarks $(ONLY)

# These three use PYTHON's own torch, if it has one, and take what it lacks from WHEELS.
WHEELS ?= wheels
GPU_OUT ?= runs/gpu
HAS_TORCH := $(PYTHON) -c "from importlib.util import find_spec; raise SystemExit(not find_spec('torch'))"
SET_UP = $(MAKE)# by another name, or `make -n` would run the recipe
gpu-demo gpu-test gpu-bench: gpu-%:
	@python="$(PYTHON)"; \
	$(HAS_TORCH) || { $(SET_UP) .venv/.runtime && python=$(BIN)/python; } && \
	$$python -m gpu.packages install "$(WHEELS)" $(if $(filter test,$*),--nixl) && \
	PYTHONPATH=.gpu-packages:$$PYTHONPATH $$python -m gpu $* "$(GPU_OUT)" $(if $(filter-out 0,$(REHEARSE)),--rehearse)

WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= $(shell uname -m)
wheels:
	$(PYTHON) -m gpu.packages fetch "$(WHEELS)" --python $(WHEELS_PYTHON) --machine $(WHEELS_MACHINE)

finetune: .venv/.dev
	$(BIN)/python -m benchmarks.suites.finetune

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@

.venv/oldest-transformers: .venv/.dev
	@rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@.partial $(OLDEST_TRANSFORMERS)
	@mv $@.partial $@

.venv-oldest/.dev: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(OLDEST_TORCH) $(OLDEST_TRANSFORMERS) --editable ".[dev]"
	@touch $@

# torchft comes without its dependencies, which would bring a second torch.
PEERS = $(shell $(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['bench'])")
.venv/peers: | .venv/.runtime
	$(BIN)/pip install --quiet --no-warn-conflicts --target $@.partial $(filter-out torchft%,$(PEERS))
	$(BIN)/pip install --quiet --no-deps --target $@.partial $(filter torchft%,$(PEERS))
	@mv $@.partial $@
