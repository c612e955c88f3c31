PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: train test test-slow lint bench

train: $(VENV)/.core  ## Train the quick start on 2 CPU ranks, which every machine has
	$(BIN)/python tools/train_net.py --config-file configs/quickstart/digits.yaml --num-gpus 2 MODEL.DEVICE cpu

test: $(VENV)/.test  ## Run the tests
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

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
