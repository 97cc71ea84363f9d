PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo

.PHONY: demo test test-slow lint bench install

install: $(VENV)/installed-test

demo: $(VENV)/installed-test
	rm -rf $(DEMO)
	$(BIN)/nnkit synthesise $(DEMO)/corpus
	$(BIN)/nnkit train configs/demo.yaml --data $(DEMO)/corpus/train --valid $(DEMO)/corpus/dev --out $(DEMO)
	$(BIN)/nnkit decode $(DEMO)/model.safetensors --data $(DEMO)/corpus/test > $(DEMO)/hypotheses.txt
	@head -n 5 $(DEMO)/hypotheses.txt

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 8

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 8 -m slow

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

bench: $(VENV)/installed-peers
	$(BIN)/python -m benchmarks.lstm
	$(BIN)/python -m benchmarks.components
	$(BIN)/python -m benchmarks.network

# The stem is one of pyproject.toml's extras.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
