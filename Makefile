PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
# Arguments for pytest, as in `make test TESTS=tests/ema`.
TESTS ?=
BIN := $(VENV)/bin
PYTEST := -m pytest --quiet --numprocesses 2 --dist loadfile --durations 10
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-lowest lint wheel-check gpu-check

demo: $(VENV)/.base
	$(BIN)/posthoc train digits

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m slow $(TESTS)

test-lowest: $(LOWEST)/.installed
	PYTHONPATH=$(CURDIR)/src $(LOWEST)/bin/python $(PYTEST) $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(VENV)/.dev
	bash .ci/wheel $(abspath $(BIN)/python)

# Uses the torch that the machine has, and installs nothing.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@# Apart and without torchvision: see `inception_library` in tests/conftest.py.
	$(INSTALL) --no-deps --upgrade --target $(VENV)/inception torch-fidelity
	touch $@ $(VENV)/.base

$(LOWEST)/.installed: pyproject.toml constraints.txt .ci/lowest.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/lowest.txt --editable '.[dev,fid]'
	touch $@
