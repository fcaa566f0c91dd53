PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# Without cached bytecode, every process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint parts

# Needs no key and, once installed, no network.
demo: $(VENV)/.base
	$(BIN)/orchestrator demo

# The summary lists each skipped test with its reason. Narrow the run with ARGS="tests/actors -x".
test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# The soaks, and the tests that start a model, Temporal, a browser or many processes.
test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p actors -p orchestrator -p simulation
	$(BIN)/lint-imports

# The real model, servers and browser that some tests need and otherwise skip. For Debian, with micromamba.
parts:
	PYTHON="$(PYTHON)" bash scripts/install-parts.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV) ..."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV), with the development tools ..."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	@touch $@ $(VENV)/.base
