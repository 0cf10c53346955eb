# `make run` installs the package into .venv first. `make test` and `make install` add the extras.
# ARGS is passed on, and in `make run` it takes the place of the first run's preset:
#   make run ARGS="parallel=fsdp"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all lint install

run: .venv/runnable
	$(BIN)/python -m dragon_exp $(or $(ARGS),experiment=first_run 'callbacks.samples.prompt=def ')

test: install
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-all: install
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/runnable: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, with the extras and the test tools. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch .venv/runnable $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
