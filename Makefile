PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --no-compile
# On all cores, where pip would use one. Some packages ship files that do not compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib src || true
# `make test` is quicker if Python compiles only what is imported, and keeps it.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
# Tiny models and texts are not worth the threads that would load and tokenize them, and huge pages speed up the heap.
# `make test-rest` runs with the libraries' defaults.
FOR_TINY_MODELS := HF_DEACTIVATE_ASYNC_LOAD=1 TOKENIZERS_PARALLELISM=false GLIBC_TUNABLES=glibc.malloc.hugetlb=1

# The targets for a GPU install nothing, so that they need no network. They use .venv if there is one.
GPU_PYTHON := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: install quickstart test test-rest test-gpu lint bench bench-gpu

install: .venv/.dev-installed
	@$(COMPILE)

quickstart: .venv/.installed
	$(BIN)/etude train quickstart

test: .venv/.dev-installed
	$(FOR_TINY_MODELS) $(PYTEST) -m "not thorough"

test-rest: .venv/.dev-installed
	$(PYTEST) -m thorough

test-gpu:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest tests/gpu --gpu --numprocesses auto --maxprocesses 4

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/step.py --steps 2
	$(BIN)/python benchmarks/sampling.py $(VLLM)
	$(BIN)/python benchmarks/growth.py

bench-gpu:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) benchmarks/gpu.py $(WORKLOADS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Etude needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Etude into .venv. The first time takes a few minutes."
	$(INSTALL) --editable .
	@$(COMPILE)
	@touch $@

.venv/.dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch .venv/.installed $@
