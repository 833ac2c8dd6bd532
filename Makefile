# Every target sets up what it needs in .venv, given only Python 3.11 or later.
BIN := .venv/bin
PINS := requirements.lock
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

.PHONY: demo test test-slow rehearsal soak bench bench-long lint setup pins trainers
.DELETE_ON_ERROR:

demo: setup
	$(BIN)/seatrial demo

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup $(PYTEST_FLAGS)

test-slow: setup
	$(BIN)/pytest -m slow

# MAXTEXT=~/maxtext make rehearsal
rehearsal: setup
	@test -d "$$MAXTEXT/.venv" || { echo 'Set MAXTEXT to a checkout with a .venv; see docs/from-xlml.md' >&2; exit 2; }
	$(BIN)/pytest -m "" tests/flows/test_rehearsal.py

# SEED="3 4 5" make soak
soak: setup
	$(BIN)/pytest --quiet -m slow tests/deployed/test_soak.py::test_a_whole_night

bench: setup
	$(BIN)/pytest --quiet -m "not long" tests/benchmarks/bench_*.py

bench-long: setup
	$(BIN)/pytest --quiet tests/benchmarks/bench_*.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

trainers: .tools/trainers/installed

# With pip, which takes a CPU build of PyTorch where it is set up to find one.
.tools/trainers/installed: tests/trainers/requirements.txt
	cmp -s $< $@ || { $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet -r $<; }
	cp $< $@

# Keeps the versions that still fit pyproject.toml. To move them all: make pins UPGRADE=--upgrade
pins: | $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 $(UPGRADE) \
		--no-annotate --custom-compile-command 'make pins' --quiet --output-file $(PINS)

# Without bytecode, Prefect takes three times as long to import, and Python may be set to write none.
.venv/installed: pyproject.toml $(PINS) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r $(PINS) -e .
	$(BIN)/python -m compileall -q lib
	touch $@

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo 'Python 3.11 or later is needed; name it: make PYTHON=/path/to/python' >&2; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(PINS) uv
