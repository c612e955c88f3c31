PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# check-gpu installs nothing: it takes the environment if there is one, or else the Python at hand.
CHECK_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
REPORT ?= output/gpu-report.md

# Detectron2's compiled part needs conda-forge's torch, so it has an environment of its own.
CONDA ?= micromamba
DETECTRON2 ?= .venv-detectron2
ON_OLDER_TORCH = tests/test_private_torch_names.py tests/test_train_loop.py \
	'tests/test_tensor_pairs.py::test_one_process[Half]' \
	'tests/test_tensor_pairs.py::test_two_ranks[ddp-even]' \
	tests/parallel/test_sharding.py::test_on_four_ranks

.PHONY: train test test-cpu test-cuda test-detectron2 check-gpu test-slow lint bench

train: $(VENV)/.core  ## Train the quick start on 2 CPU ranks, which every machine has
	$(BIN)/python tools/train_net.py --config-file configs/quickstart/digits.yaml --num-gpus 2 MODEL.DEVICE cpu

test: test-cpu test-cuda  ## Run the tests

test-cpu: $(VENV)/.test  ## Run the tests that need no GPU
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not (slow or cuda or detectron2)'

test-cuda: $(VENV)/.test  ## Run the CUDA tests on two simulated GPUs
	PYTHONPATH='$(CURDIR)/tests/simulated_cuda/site' $(BIN)/pytest -n 2 -m 'cuda and not slow'

test-detectron2: $(DETECTRON2)/.test  ## Run the tests that need Detectron2, on its older torch
	CUDA_VISIBLE_DEVICES= $(DETECTRON2)/bin/python -m pytest -n 2 $(PYTEST_FLAGS) \
		tests/compat $(ON_OLDER_TORCH)

check-gpu:  ## Run the CUDA tests, the peer benchmark and a tuning run on real GPUs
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

# PointRend imports OpenCV. The tests compare the environment with the two lists.
$(DETECTRON2)/check.txt:
	$(CONDA) create --yes --quiet --prefix '$(abspath $(DETECTRON2))' --channel conda-forge \
		python=3.12 'detectron2=0.6=cpu*' pip
	$(DETECTRON2)/bin/pip install --quiet opencv-python-headless pytest pytest-timeout pytest-xdist
	$(DETECTRON2)/bin/pip list --format=freeze > $(DETECTRON2)/packages.txt
	$(DETECTRON2)/bin/pip check > $@ || true

$(DETECTRON2)/.test: pyproject.toml setup.py $(DETECTRON2)/check.txt
	$(DETECTRON2)/bin/pip install --quiet .
	touch $@

# Each stamp stands for the project, installed with the extra of that name.
$(VENV)/.core $(VENV)/.test $(VENV)/.peers: $(VENV)/.%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
