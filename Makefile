PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench manual

demo: .venv/.core
	$(BIN)/colofunc train --mesh dp=2 --steps 300

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

manual: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m manual

bench: .venv/.core
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
