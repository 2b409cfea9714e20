PYTHON ?= python3
BIN := .venv/bin
# Extra requirements for pip, such as "torch==2.6.* torchvision==0.21.*".
PINS ?=
# The Tritons of PyTorch 2.7, 2.8 and 2.9.
TRITONS ?= 3.3.1 3.4.0 3.5.1
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick test-bounds test-tritons lint docs

demo: .venv/.installed
	$(BIN)/anchorkit demo --out anchorkit-demo

test: lint docs
	$(PYTEST)

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The CPU kernels again, with every array index checked. They compile afresh, into a cache of their own.
test-bounds: .venv/.installed-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=build/bounds-checked $(BIN)/pytest -q -k "not triton and not billion" \
		--ignore tests/kernels/gpu --deselect tests/kernels/test_robustness.py::test_an_install_with_no_writable_cache \
		tests/kernels tests/recipes tests/assign tests/losses tests/detect tests/analysis

# Compile every GPU kernel with older Tritons, and read the code that they give. It needs no GPU.
test-tritons: $(TRITONS:%=build/triton-%) .venv/.installed-dev
	for version in $(TRITONS); do \
		PYTHONPATH=build/triton-$$version $(BIN)/pytest -q tests/kernels/gpu/test_compiled.py || exit; \
	done

build/triton-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$*

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

.venv/.installed-dev: pyproject.toml tests/peers/requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[train,dev]" $(PINS)
	$(BIN)/python -m pip install --quiet --no-deps --requirement tests/peers/requirements.txt
	@# YOLOX's package declares a mkdocstrings plugin that it does not ship, which would stop `make docs`.
	rm -f .venv/lib/python*/site-packages/pixeltable_yolox-*.dist-info/entry_points.txt
	touch $@ .venv/.installed
