PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo
TORCHAUDIO_VENV ?= build/torchaudio

.PHONY: demo test test-slow lint bench install api notebooks torchaudio

install: $(VENV)/installed-test

demo: $(VENV)/installed-test
	rm -rf $(DEMO)
	$(BIN)/nnkit train demo --out $(DEMO)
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

api: $(VENV)/installed-test
	$(BIN)/python docs/generate_api.py build/api

notebooks: $(VENV)/installed-test
	$(BIN)/python notebooks/execute.py notebooks/*.ipynb

bench: $(VENV)/installed-peers torchaudio
	$(BIN)/python -m benchmarks.lstm
	$(BIN)/python -m benchmarks.components
	$(BIN)/python -m benchmarks.network
	$(TORCHAUDIO_VENV)/bin/python -m benchmarks.transducer

torchaudio:
	$(MAKE) VENV=$(TORCHAUDIO_VENV) $(TORCHAUDIO_VENV)/installed-torchaudio

# The stem is one of pyproject.toml's extras.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
