PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo
TORCHAUDIO_VENV ?= build/torchaudio

.PHONY: demo check test test-slow lint package bench bench-peers install api notebooks torchaudio

install: $(VENV)/installed-test

demo: $(VENV)/installed-test
	rm -rf $(DEMO)
	$(BIN)/nnkit train demo --out $(DEMO)
	$(BIN)/nnkit decode $(DEMO)/model.safetensors --data $(DEMO)/corpus/test > $(DEMO)/hypotheses.txt
	@head -n 5 $(DEMO)/hypotheses.txt

# It needs only Python and pip. Tests whose oracle is missing are skipped, and listed.
check: lint test package

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 8

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 8 -m slow

# pyright needs the libraries that nnkit imports, matplotlib among them.
lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

package:
	.ci/package $(PYTHON)

api: $(VENV)/installed-test
	$(BIN)/python docs/generate_api.py docs/api

notebooks: $(VENV)/installed-test
	$(BIN)/python notebooks/execute.py notebooks/*.ipynb

# With a Python that already has JAX and PyTorch, nothing is installed or downloaded.
bench:
	@for python in $(BIN)/python $(PYTHON); do \
	  if $$python -c 'import flax, torch' 2> /dev/null; then found=$$python; break; fi; \
	done; \
	if [ -z "$$found" ]; then $(MAKE) bench-peers || exit; found=$(BIN)/python; fi; \
	if [ -z "$$TORCHAUDIO_PYTHON" ] && [ -e $(TORCHAUDIO_VENV)/installed-torchaudio ]; then \
	  export TORCHAUDIO_PYTHON=$(TORCHAUDIO_VENV)/bin/python; \
	fi; \
	$$found -m benchmarks $(OPTIONS)

bench-peers: $(VENV)/installed-bench torchaudio

torchaudio:
	$(MAKE) VENV=$(TORCHAUDIO_VENV) $(TORCHAUDIO_VENV)/installed-torchaudio

# The stem is one of pyproject.toml's extras.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
