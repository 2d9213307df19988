PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test check test-versions test-arm test-windows lint docs bench notebooks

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

# The native tests on an emulated ARM CPU. It needs qemu-user and micromamba. With ARM_CPU=neoverse-n1
# there is no smmla. A process cannot start another under qemu, so Python is a script that runs it.
ARM = $(abspath $(VENV))/arm
ARM_CPU ?= max,sve=off,pauth=off
EMULATED_TESTS = -m pytest -q -p no:cacheprovider -n auto $(or $(ARGS),tests/native)
test-arm: $(ARM)/.ready
	PYTHONPATH="$(ARM)/wheels:$(CURDIR)" QEMU_CPU=$(ARM_CPU) JCONV_LANES=4 \
	  JCONV_SWEEP=$(or $(SEEDS),0:24) $(ARM)/bin/emulated $(EMULATED_TESTS)

WHEELS = $(BIN)/python -m pip install --quiet --only-binary :all: jax chex llvmlite pytest pytest-xdist
$(ARM)/.ready: | $(BIN)/python
	micromamba create -q -y -p $(ARM) --platform linux-aarch64 -c conda-forge \
	  python=3.11 libstdcxx sysroot_linux-aarch64=2.28
	$(WHEELS) --target $(ARM)/wheels --python-version 3.11 --platform manylinux2014_aarch64 \
	  $(foreach glibc,17 27 28,--platform manylinux_2_$(glibc)_aarch64)
	printf '#!/bin/sh\nexec qemu-aarch64 -L %s -0 "$$0" %s "$$@"\n' \
	  $(ARM)/aarch64-conda-linux-gnu/sysroot $(ARM)/bin/python3.11 > $(ARM)/bin/emulated
	chmod +x $(ARM)/bin/emulated
	touch $@

# The same with Python for Windows. It needs wine and micromamba.
WINDOWS = $(abspath $(VENV))/windows
test-windows: $(WINDOWS)/.ready
	WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all PYTHONPATH='Z:$(WINDOWS)/wheels;Z:$(CURDIR)' \
	  WINEDLLOVERRIDES=ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b \
	  wine $(WINDOWS)/python.exe $(EMULATED_TESTS)

# Python's module for WMI does not work under wine, and pytest needs colorama only on Windows.
$(WINDOWS)/.ready: | $(BIN)/python
	micromamba create -q -y -p $(WINDOWS) --platform win-64 -c conda-forge python=3.12
	$(WHEELS) colorama --target $(WINDOWS)/wheels --python-version 3.12 --platform win_amd64
	rm $(WINDOWS)/DLLs/_wmi.pyd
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
