PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-bounds

demo: .venv/.installed
	$(BIN)/anchorkit demo --out anchorkit-demo

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

# The CPU kernels again, with every array index checked. They compile afresh, into a cache of their own.
test-bounds: .venv/.installed-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=build/bounds-checked $(BIN)/pytest -q -k "not triton and not billion" \
		--ignore tests/kernels/gpu --deselect tests/kernels/test_robustness.py::test_an_install_with_no_writable_cache \
		tests/kernels tests/recipes tests/assign tests/losses tests/detect tests/analysis

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml tests/peers/requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[train,dev]"
	$(BIN)/python -m pip install --quiet --no-deps --requirement tests/peers/requirements.txt
	touch $@ .venv/.installed
