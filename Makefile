# With CANN in the environment, this is an Ascend machine: its Python is used as it is.
# Anywhere else, everything is installed into .venv. The test rigs always go into .venv/rigs.
RIGS := .venv/rigs
ON_ASCEND := $(filter-out $(CURDIR)/$(RIGS)/cann,$(ASCEND_HOME_PATH))
PYTHON ?= python3
PY := $(if $(ON_ASCEND),$(PYTHON),.venv/bin/python)
# Of the modules installed, few are ever imported. In .venv, Python compiles those as it meets them.
PIP := $(PY) -m pip install --quiet $(if $(ON_ASCEND),,--no-compile --constraint constraints.txt)
unexport PYTHONDONTWRITEBYTECODE
# pip respects an installed package's pins, such as Triton-Ascend's on numpy, only if it is named.
DEVICE_EXTRA := $(if $(ON_ASCEND),npu,cpu)
WORKERS ?= 2
# The tests run in parallel processes, which threads would only slow.
test-device test-double ascend-check: export OMP_NUM_THREADS = 1

.PHONY: setup demo test format lint test-device test-double ascend-check npu-double bench

setup: $(RIGS)/python

$(RIGS)/python: pyproject.toml setup.py constraints.txt
ifndef ON_ASCEND
	$(PYTHON) -m venv .venv
endif
	$(PIP) --editable '.[$(DEVICE_EXTRA),test]'
	mkdir -p $(RIGS)
	$(PY) -c 'import sys; print(sys.executable)' > $@

# Only the tests need these, so `make demo` does not bring them onto an Ascend machine.
$(RIGS)/clients: $(RIGS)/python
	$(PIP) --editable '.[$(DEVICE_EXTRA),examples]'
	touch $@

# Each rig has its own folder: torch_npu breaks `import torch` where there is no CANN, and
# Triton-Ascend installs under the name `triton`.
INSTALL_RIG = $(PY) -m pip install --quiet --no-compile --no-deps --target $(@D)

# torch_npu aborts beside a CUDA build of torch, as PyPI's is on Linux. The rig then gets its own.
$(RIGS)/npu/.installed: tests/npu_double/requirements.txt | setup
	rm -rf $(@D)
	$(INSTALL_RIG) --requirement $<
	$(PY) -c 'import torch; raise SystemExit(bool(torch.version.cuda))' || \
	    $(INSTALL_RIG) --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
	touch $@

$(RIGS)/ascend/.installed: tests/ascend_compile/requirements.txt | setup
	rm -rf $(@D)
	$(INSTALL_RIG) --requirement $<
	touch $@

$(RIGS)/cann/.built: tests/npu_double/cann.c tests/npu_double/build_cann.py $(RIGS)/npu/.installed
	$(PY) tests/npu_double/build_cann.py $(RIGS)/npu/torch_npu $(@D)
	touch $@

npu-double: $(RIGS)/cann/.built

demo: setup
	$(PY) -m torch_fp8_ascend demo

# Two steps run at a time, so that one fills the cores that the other leaves idle.
test: setup
	$(MAKE) --jobs=2 --output-sync $(RIGS)/clients npu-double $(RIGS)/ascend/.installed
	$(MAKE) --jobs=2 --output-sync lint test-device test-double ascend-check

format: setup
	$(PY) -m ruff check --fix-only .
	$(PY) -m ruff format .

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

# On the NPU or GPU if there is one, and otherwise in Triton's interpreter.
test-device: $(RIGS)/clients npu-double $(RIGS)/ascend/.installed
	$(PY) -m pytest -q -n $(WORKERS) --dist worksteal

test-double: $(RIGS)/clients npu-double
	tests/npu_double/run -m pytest -q -n $(WORKERS) --dist worksteal -m 'not host'

ascend-check: npu-double $(RIGS)/ascend/.installed
	$(PY) -m tests.ascend_compile.check

bench: setup
	$(PY) -m benchmarks.scaled_mm
	$(PY) -m benchmarks.blocks
	$(PY) -m benchmarks.decoding
	$(PY) -m benchmarks.linear
	$(PY) -m benchmarks.decoder_layer
	$(PY) -m benchmarks.quantize
	$(PY) -m benchmarks.host
