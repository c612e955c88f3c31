PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# check-gpu installs nothing: it takes the environment if there is one, or else the Python at hand.
CHECK_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
REPORT ?= output/gpu-report.md

.PHONY: train test test-cpu test-cuda check-gpu test-slow lint bench

train: $(VENV)/.core  ## Train the quick start on 2 CPU ranks, which every machine has
	$(BIN)/python tools/train_net.py --config-file configs/quickstart/digits.yaml --num-gpus 2 MODEL.DEVICE cpu

test: test-cpu test-cuda  ## Run the tests

test-cpu: $(VENV)/.test  ## Run the tests that need no GPU
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not (slow or cuda)'

test-cuda: $(VENV)/.test  ## Run the CUDA tests on two simulated GPUs
	PYTHONPATH='$(CURDIR)/tests/simulated_cuda/site' $(BIN)/pytest -n 2 -m 'cuda and not slow'

check-gpu:  ## Run the CUDA tests and the peer benchmark on real GPUs, and write a report
	$(CHECK_PYTHON) tests/check_gpu.py --report '$(REPORT)'

test-slow: $(VENV)/.test  ## Run the acceptance runs, which take minutes each
	$(BIN)/pytest -m slow

lint: $(VENV)/.test  ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers  ## Time Hookline beside a hand-written loop and its peers
	$(BIN)/python tools/compare_peers.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp stands for the project, installed with the extra of that name.
$(VENV)/.core $(VENV)/.test $(VENV)/.peers: $(VENV)/.%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
