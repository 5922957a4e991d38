PYTHON ?= python3
TORCH ?= 2.14.1
BIN := .venv/bin
OTHER := .venv/torch-$(TORCH)
CORE := core graph partition schedules compiler runtime api collectives optim transforms checkpoint

.PHONY: demo test test-core lint bench manual

demo: .venv/.core
	$(BIN)/colofunc train --mesh dp=2 --steps 300

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The core's tests on another torch, in an environment of its own: make test-core TORCH=2.11.0
test-core: $(OTHER)/.core
	$(OTHER)/bin/pytest --numprocesses 2 --dist loadfile $(addprefix tests/,$(CORE)) $(ARGS)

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

$(OTHER)/.core: pyproject.toml constraints.txt
	test -x $(OTHER)/bin/pip || $(PYTHON) -m venv $(OTHER)
	grep -Ev '^(torch|triton)==' constraints.txt > $(OTHER)/constraints.txt
	$(OTHER)/bin/pip install --quiet --constraint $(OTHER)/constraints.txt torch==$(TORCH) \
		--editable '.[huggingface]' peft pytest pytest-timeout pytest-xdist
	touch $@
