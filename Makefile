PYTHON ?= python3
# The device to install JAX for: empty for CPU, or tpu or gpu.
ACCELERATOR ?=
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock --editable
PYTEST := $(BIN)/python -m pytest
# Compiling is much of the tests' time, and each of these flags halves it. A jaxlib that lacks
# the second would abort, so it is only for the series that is known to have it.
OLD_EMITTERS = $(shell $(BIN)/pip show jaxlib 2>/dev/null | grep -q '^Version: 0\.10\.' && echo --xla_cpu_use_fusion_emitters=false)
UNOPTIMIZED = XLA_FLAGS='$(strip --xla_backend_optimization_level=0 $(OLD_EMITTERS))'

EXTRAS := plan beam dataflow tfds hf wandb mlflow ctranslate2

.PHONY: install $(EXTRAS) demo test test-medium test-accelerator test-slow test-all lint bench lock

install: $(VENV)/installed$(ACCELERATOR)

# Made once, so that a later command without PYTHON=... keeps the interpreter.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pegasus-jax needs Python 3.11, 3.12 or 3.13. Name one: make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed$(ACCELERATOR): setup.py requirements.lock | $(BIN)/pip
	$(INSTALL) '.$(ACCELERATOR:%=[%])'
	touch $@

$(EXTRAS): %: $(VENV)/with-%

# An extra is large, or not on every package index, so only what needs it installs it.
$(VENV)/with-%: $(VENV)/installed$(ACCELERATOR)
	$(INSTALL) '.[$*]'
	touch $@

demo: install
	$(BIN)/pegasus-jax demo

test: $(VENV)/with-dev
	$(UNOPTIMIZED) $(PYTEST) -n 2 --dist loadfile -m 'not (medium or slow or full or accelerator)'

test-medium: $(VENV)/with-dev
	$(UNOPTIMIZED) $(PYTEST) -n 2 --dist loadfile -m 'medium and not (slow or full)'

# Needs no accelerator: only the GPU compiler.
test-accelerator: $(VENV)/with-dev $(VENV)/with-gpu
	$(PYTEST) -n 2 -m accelerator

# These often wait, so three at once suit two cores.
test-slow: $(VENV)/with-dev
	$(UNOPTIMIZED) $(PYTEST) -n 3 --dist worksteal -m 'slow and not full'

test-all: $(VENV)/with-dev $(VENV)/with-gpu
	$(PYTEST)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@command -v shellcheck >/dev/null || { echo "make lint needs shellcheck for launch/*.sh. Install it, as with: apt-get install shellcheck" >&2; exit 1; }
	shellcheck launch/*.sh .ci/run

bench: $(VENV)/with-dev $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(CASES)

# Needs uv, and a package index that has libtpu. One lock serves Python 3.11 to 3.13, through markers.
lock:
	uv pip compile setup.py --all-extras --universal --python-version 3.11 --no-header \
		--no-annotate --quiet --output-file requirements.lock
