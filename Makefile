PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests marked tiny spend their time compiling. These flags make that three times as fast, if XLA has them.
QUICK := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1
# Only what is imported gets compiled, and the tests start Python many times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough test-tiny test-others lint docs bench simulations accelerator accelerator-test gpu-check newest

demo: $(VENV)/.core
	$(BIN)/jaxcca demo

# Which tests to run, by their marks.
CASES := not thorough

# The workers, and the processes that tests start, share what they compile.
test: export JAX_COMPILATION_CACHE_DIR := $(abspath $(VENV))/compiled
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0.1
# JAX spends time labelling each operation with its lines of Python, which no test reads.
test: export JAX_TRACEBACK_IN_LOCATIONS_LIMIT := 0
test: $(VENV)/.dev
	rm -rf "$$JAX_COMPILATION_CACHE_DIR"
	$(MAKE) --no-print-directory --jobs=2 --keep-going test-tiny test-others

test-thorough:
	$(MAKE) --no-print-directory test CASES=thorough

# The flags hold for a whole process, so these are two runs. Side by side, each uses the cores while the other waits.
test-tiny:
	XLA_FLAGS="$(QUICK)" $(BIN)/python -c "import jax; jax.devices()" 2>/dev/null && export XLA_FLAGS="$(QUICK)"; \
		$(BIN)/pytest -n 2 --dist worksteal -m "tiny and $(CASES)"

test-others:
	$(BIN)/pytest -n 2 --dist worksteal -m "not tiny and $(CASES)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	rm -rf docs/reference
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env -c docs . build/docs

bench: $(VENV)/.core
	$(BIN)/jaxcca bench

simulations: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal benchmarks/simulations

# The next two install nothing: set BIN to the folder of a Python that has JAX for your device.
accelerator:
	$(BIN)/python -m benchmarks accelerator

# PyTorch and the workers share the GPU. A TPU admits one process, so add WORKERS=0 there.
accelerator-test: WORKERS ?= 8
accelerator-test:
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal \
		tests/test_contract.py tests/test_linalg.py tests/test_losses.py tests/test_retrieval.py \
		tests/stats tests/linear tests/deep tests/train

# XLA's GPU compiler, with no card. It has a folder of its own, so that the tests never meet it.
gpu-check: $(VENV)/.gpu-compiler
	PYTHONPATH="$(abspath $(VENV))/gpu-compiler" $(BIN)/python -m benchmarks compiler $(if $(RECORD),,-- --check)

# The newest JAX needs a newer Python than the oldest that jaxcca supports.
newest: NEWEST ?= $(PYTHON)
newest:
	$(NEWEST) -m venv $(VENV)/newest
	$(VENV)/newest/bin/pip install --quiet --no-compile --upgrade --upgrade-strategy eager . pytest pytest-xdist
	$(VENV)/newest/bin/python -m pytest -q -n 2 --dist worksteal -o filterwarnings='error::DeprecationWarning:jaxcca' \
		tests/stats tests/fitting/test_own_code.py tests/test_contract.py tests/test_meshes.py \
		-k "test_covariances or test_partial.py or test_own_code or pcca-a or one_all_reduce or set_mesh"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e ".[dev,bench,h5ad,hdf5,images,meteor,plot,tables]"
	@# On Python 3.11, anndata holds pandas back, though what the tests need of it works with the newest.
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts "pandas>=3"
	touch $@ $(VENV)/.core

$(VENV)/.docs: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-compile -e ".[docs,encoder]"
	touch $@

$(VENV)/.gpu-compiler: $(VENV)/.core
	rm -rf $(VENV)/gpu-compiler
	$(BIN)/pip install --quiet --no-compile --target $(VENV)/gpu-compiler nvidia-cuda-nvcc \
		jax-cuda13-plugin==$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)")
	touch $@
