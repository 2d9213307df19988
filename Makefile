PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs bench notebooks

# make demo PHOTO=my.jpg trains on your own picture.
demo: $(VENV)/.demo
	$(BIN)/python examples/upsample.py $(if $(PHOTO),"$(PHOTO)")

# make test EXTRAS=peers also compares with PyTorch and ONNX Runtime.
test: $(VENV)/.test $(EXTRAS:%=$(VENV)/.%)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds the site into site/.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# make bench ARGS="transposed --mode forward" times fewer rows.
bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

# make notebooks ARGS=--inplace also saves their outputs.
notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(ARGS) notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these files records that one extra of pyproject.toml is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
