PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST_ON_CPU := CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2

.PHONY: quickstart test test-integrations test-vllm test-gpu gpu-check lint docs

quickstart: .venv/installed
	$(BIN)/forkwise train quickstart

test: .venv/installed-dev
	$(PYTEST_ON_CPU)

test-integrations: .venv/installed-integrations
	$(PYTEST_ON_CPU) tests/integrations

test-vllm: .venv/installed-dev .venv-vllm/installed
	$(BIN)/pytest tests/samplers/vllm/against_vllm.py -v -s

test-gpu: .venv/installed-dev
	$(BIN)/pytest --numprocesses 4 tests/gpu

gpu-check: .venv/installed
	$(BIN)/python benchmarks/gpu.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python tools/settings_page.py > docs/settings.md
	$(BIN)/python tools/moving_page.py

.venv-vllm/installed: tests/samplers/vllm/install_server.sh
	PYTHON=$(PYTHON) sh $< .venv-vllm

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch $@

.venv/installed-integrations: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev-integrations]'
	touch $@
