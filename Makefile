PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: quickstart test test-integrations test-vllm gpu-check lint docs

quickstart: .venv/installed
	$(BIN)/forkwise train quickstart

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2

test-integrations: .venv/installed-integrations
	$(BIN)/pytest --numprocesses 2 tests/integrations

test-vllm: .venv/installed-dev .venv-vllm/installed
	$(BIN)/pytest tests/samplers/vllm/against_vllm.py -v -s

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
