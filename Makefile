PYTHON ?= python3
BIN := .venv/bin
MARKS := not thorough

.PHONY: install quickstart test test-all lint pytest docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	@# pip would compile on one core. Some packages ship files that are not Python 3.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib longtrail >/dev/null 2>&1 || true
	touch $@

quickstart: install
	$(BIN)/longtrail run quickstart

test: install
	$(MAKE) --no-print-directory -j 2 lint pytest

test-all: install
	$(MAKE) --no-print-directory test MARKS=

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest:
	$(BIN)/pytest -n 2 --dist loadfile -m '$(MARKS)'

docs: install
	$(BIN)/python docs/reference.py
