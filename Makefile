PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The extra with the ONNX Runtime that is installed, or else one that this host can run. It is empty, with a
# message, if there is none.
ifndef RUNTIME
INSTALLED := $(patsubst $(VENV)/.installed-%,%,$(firstword $(wildcard $(VENV)/.installed-*)))
RUNTIME := $(or $(INSTALLED),$(shell $(PYTHON) -I loadtest/migload/gpu/builds.py))
endif
STAMP := $(VENV)/.installed-$(RUNTIME)
# constraints.txt holds the builds for `cpu` and `gpu`. The other extras pin their own.
OWN_PINS_gpu-sm100 := onnxruntime-gpu
OWN_PINS_gpu-cuda12 := onnxruntime-gpu|torch|triton|cuda-bindings
# With this set, every process would compile the tests and their helpers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-quick test-gpu test-cluster servers lint schema pins

setup: $(STAMP)
	@$(BIN)/python hatch_build.py

$(STAMP): pyproject.toml hatch_build.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 13) else \
		"migload needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	@test -n "$(RUNTIME)"
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing migload with the extras plan, export and $(RUNTIME). The first time, this takes a few minutes."
	@# The builds for another runtime would share their files with these.
	@if test ! -f $@ && ls $(VENV)/.installed-* >/dev/null 2>&1; then \
		$(BIN)/pip list --format freeze | grep -oE '^(onnxruntime[^=]*|nvidia-.*-cu1[23])' \
		| xargs $(BIN)/pip uninstall --quiet --yes && rm $(VENV)/.installed-*; fi
	@grep -vE '^($(or $(OWN_PINS_$(RUNTIME)),none))==' constraints.txt >$(VENV)/constraints.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt --editable ".[plan,export,$(RUNTIME),dev]"
	@$(BIN)/python -m compileall -q loadtest
	@touch $@

demo: setup
	$(BIN)/migload demo

# Most slow tests wait about as long as they work, so two cores serve more than two workers.
test: setup
	$(BIN)/pytest -m "alone and not gpu"
	$(BIN)/pytest -m "not alone and not gpu" --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-quick: setup
	$(BIN)/pytest -m "not slow and not gpu" --numprocesses 2 --dist loadfile

test-gpu: setup
	$(BIN)/pytest -m gpu --quiet --tb=short

# MIGLOAD_CRDS names a folder with KEDA's CRDs, without which their test skips.
test-cluster: setup $(VENV)/cluster/bin/prometheus
	PATH="$(abspath $(VENV))/cluster/bin:$$PATH" $(BIN)/pytest \
		tests/serving/deploy/test_cluster.py tests/serving/deploy/test_following.py

$(VENV)/cluster/bin/prometheus:
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/cluster --channel conda-forge \
		kubernetes-server kubernetes-client etcd 'nginx>=1.28' prometheus

# The servers other than Triton that the tests load. llama.cpp needs micromamba, and MLServer Python 3.11 or 3.12.
servers: $(VENV)/llama/bin/llama-server $(VENV)/mlserver/bin/mlserver

$(VENV)/llama/bin/llama-server: | setup
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/llama --channel conda-forge 'llama.cpp=*=cpu*'

$(VENV)/mlserver/bin/mlserver: | setup
	$(PYTHON) -m venv $(VENV)/mlserver
	$(VENV)/mlserver/bin/pip install --quiet --no-deps --no-compile --requirement tests/support/mlserver.txt

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: setup
	$(BIN)/python -m migload.scenario.json_schema > loadtest/migload/scenario/scenario.schema.json

# Resolves the default builds for every supported Python and system. It needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --no-annotate --no-header \
		--extra plan --extra export --extra cpu --extra gpu --extra dev pyproject.toml --output-file constraints.txt
