PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test check test-versions test-arm lint docs bench notebooks

# make demo PHOTO=my.jpg trains on your own picture.
demo: $(VENV)/.demo
	$(BIN)/python examples/upsample.py $(if $(PHOTO),"$(PHOTO)")

# make test EXTRAS=peers also compares with PyTorch and ONNX Runtime.
test: $(VENV)/.test $(EXTRAS:%=$(VENV)/.%)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

# A part of the tests that takes under three minutes, for use between commits.
CHECKS = tests/graph tests/adapters/test_arguments.py tests/adapters/test_nnx_models.py \
  tests/ops/test_conv.py tests/ops/test_pooling.py tests/native/test_sweep.py
check: $(VENV)/.test
	JCONV_FUZZ=0:12 JCONV_SWEEP=0:8 $(BIN)/python -m pytest -q -x -n auto --maxprocesses 8 $(CHECKS)

# The quick tests on the oldest versions that pyproject.toml allows, and on the newest.
# The newest JAX needs Python 3.12 or later: make test-versions NEWER_PYTHON=python3.13
NEWER_PYTHON ?= $(PYTHON)
test-versions:
	rm -rf $(VENV)/floors $(VENV)/newest
	$(PYTHON) -m venv $(VENV)/floors
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(VENV)/floors/pins.txt
	PIP_CONSTRAINT=$(abspath $(VENV))/floors/pins.txt $(MAKE) check VENV=$(VENV)/floors
	$(MAKE) check VENV=$(VENV)/newest PYTHON=$(NEWER_PYTHON)

# The kernel tests on an emulated ARM CPU. It needs qemu-aarch64 and micromamba.
ARM = $(abspath $(VENV))/arm
test-arm: $(ARM)/.ready
	PYTHONPATH="$(ARM)/wheels:." JCONV_SWEEP=$(or $(SEEDS),0:30) qemu-aarch64 -cpu neoverse-n1 \
	  -L $(ARM)/aarch64-conda-linux-gnu/sysroot $(ARM)/bin/python3.11 -m pytest -q \
	  $(or $(ARGS),tests/native/test_sweep.py tests/native/test_integers.py)

$(ARM)/.ready: | $(BIN)/python
	micromamba create -q -y -p $(ARM) --platform linux-aarch64 -c conda-forge \
	  python=3.11 libstdcxx sysroot_linux-aarch64=2.28
	$(BIN)/python -m pip install --quiet --target $(ARM)/wheels --only-binary :all: \
	  --python-version 3.11 $(foreach glibc,17 27 28,--platform manylinux_2_$(glibc)_aarch64) \
	  --platform manylinux2014_aarch64 jax chex llvmlite pytest
	touch $@

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds the site into site/.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# make bench ARGS="transposed --mode forward" times fewer rows.
bench: $(VENV)/.peers $(VENV)/.openvino
	$(BIN)/python -m benchmarks $(ARGS)

# make notebooks ARGS=--inplace also saves their outputs.
notebooks: $(VENV)/.notebooks $(VENV)/.openvino
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(ARGS) notebooks/*.ipynb

# Its dependencies are only NumPy and a telemetry client.
$(VENV)/.openvino: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps openvino
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these files records that one extra of pyproject.toml is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
