# Each target but `gpu` sets up what it needs in a virtual environment. The torch pin is for development only.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv$(if $(filter 2.13.0,$(TORCH)),,-$(TORCH))
BIN := $(VENV)/bin
DEVICE ?= cuda
REPORT ?= build/gpu-report.json
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-all lint gpu

demo: $(VENV)/.installed
	$(BIN)/meshfold demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src  # once, for the many ranks that the tests start
	$(PYTEST)

test-all: $(VENV)/.installed-dev
	$(PYTEST) -m ""

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs on the PyTorch that is there, and installs nothing.
gpu:
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m meshfold.tools.device_check \
		--device $(DEVICE) --report "$(REPORT)" $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q torch==$(TORCH) -e ".[cuda,dev,examples]"
	touch $@
