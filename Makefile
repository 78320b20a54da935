PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests marked tiny spend their time compiling. These flags make that three times as fast, if XLA has them.
QUICK := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false
# Only what is imported gets compiled, and the tests start Python many times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench accelerator

demo: $(VENV)/.core
	$(BIN)/jaxcca demo

# The workers, and the processes that tests start, share what they compile.
test: export JAX_COMPILATION_CACHE_DIR := $(abspath $(VENV))/compiled
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0.1
test: $(VENV)/.dev
	rm -rf "$$JAX_COMPILATION_CACHE_DIR"
	XLA_FLAGS="$(QUICK)" $(BIN)/python -c "import jax; jax.devices()" 2>/dev/null && export XLA_FLAGS="$(QUICK)"; \
		$(BIN)/pytest -n 2 --dist worksteal -m tiny
	$(BIN)/pytest -n 2 --dist worksteal -m "not tiny"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.noi_step

# For a TPU, run: make accelerator JAX="jax[tpu]"
accelerator: JAX ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),jax[cuda13],jax)
accelerator: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-compile "$(JAX)"
	$(BIN)/python -m benchmarks.accelerator

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e ".[dev,bench,hdf5,meteor,plot,tables]"
	touch $@ $(VENV)/.core
