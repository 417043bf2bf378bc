PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RUNTIME ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
STAMP := $(VENV)/.installed-$(RUNTIME)

.PHONY: setup demo test test-quick test-gpu lint schema pins

setup: $(STAMP)

$(STAMP): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 13) else \
		"migload needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing migload with the extras export and $(RUNTIME). The first time, this takes a few minutes."
	@if test -f $(VENV)/.installed-$(if $(filter gpu,$(RUNTIME)),cpu,gpu); then \
		$(BIN)/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu && rm $(VENV)/.installed-*; fi
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[export,$(RUNTIME),dev]"
	@$(BIN)/python -m compileall -q loadtest
	@touch $@

demo: setup
	$(BIN)/migload demo

# Most slow tests wait more than they work, so two run at once.
test: setup
	$(BIN)/pytest -m "alone and not gpu"
	$(BIN)/pytest -m "not alone and not gpu" --numprocesses 2 --dist loadfile

test-quick: setup
	$(BIN)/pytest -m "not slow and not gpu" --numprocesses 2 --dist loadfile

test-gpu: setup
	$(BIN)/pytest -m gpu -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: setup
	$(BIN)/python -m migload.scenario.json_schema > loadtest/migload/scenario/scenario.schema.json

# Resolves every extra for every supported Python and system. It needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate --no-header \
		pyproject.toml --output-file constraints.txt
