# With CANN in the environment, this is an Ascend machine: its Python is used as it is.
# Anywhere else, everything is installed into .venv. The test rigs always go into .venv/rigs.
SHELL := bash
RIGS := .venv/rigs
ON_ASCEND := $(filter-out $(CURDIR)/$(RIGS)/cann,$(ASCEND_HOME_PATH))
PYTHON ?= python3
PY := $(if $(ON_ASCEND),$(PYTHON),.venv/bin/python)
ifdef ON_ASCEND
# pip keeps Triton-Ascend, and its pins on numpy and pytest, only if its version is in the request.
KEPT = $(shell $(PY) -m pip list --format=freeze | grep -iE '^(torch|triton)(.npu|.ascend)?==')
PIP = $(PY) -m pip install --quiet $(KEPT)
else
# Few of the modules installed are ever imported. Python compiles those as it meets them.
PIP := $(PY) -m pip install --quiet --no-compile --constraint constraints.txt
endif
unexport PYTHONDONTWRITEBYTECODE
WORKERS ?= 2
# The tests run in parallel processes, which threads would only slow.
test quick test-device test-double test-vllm ascend-check: export OMP_NUM_THREADS = 1

.PHONY: setup demo test quick format lint test-device test-double test-vllm ascend-check ascend-speed report-bounds npu-double vllm-double bench

setup: $(RIGS)/python

$(RIGS)/python: pyproject.toml setup.py constraints.txt
ifdef ON_ASCEND
	$(PIP) --editable '.[test]'
else
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[cpu,test]'
endif
	mkdir -p $(RIGS)
	$(PY) -c 'import sys; print(sys.executable)' > $@

# Only the tests need these, so `make demo` does not bring them onto an Ascend machine.
$(RIGS)/clients: $(RIGS)/python
	$(PIP) --editable '.[examples]'
	touch $@

# Each rig has its own folder: torch_npu breaks `import torch` where there is no CANN, and
# Triton-Ascend installs under the name `triton`.
INSTALL_RIG = $(PY) -m pip install --quiet --no-compile --no-deps --target $(@D)

# torch_npu aborts beside a CUDA build of torch, as PyPI's is on Linux. The rig then gets its own.
$(RIGS)/npu/.installed: tests/npu_double/requirements.txt | setup
	rm -rf $(@D)
	$(INSTALL_RIG) --requirement $<
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(PY) -c 'import torch; exit(bool(torch.version.cuda))' || \
	    $(INSTALL_RIG) --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
	touch $@

$(RIGS)/ascend/.installed: tests/ascend_compile/requirements.txt | setup
	rm -rf $(@D)
	$(INSTALL_RIG) --requirement $<
	touch $@

$(RIGS)/cann/.built: $(wildcard tests/npu_double/*.c) tests/npu_double/build_cann.py $(RIGS)/npu/.installed
	$(PY) tests/npu_double/build_cann.py $(RIGS)/npu/torch_npu $(@D)
	touch $@

$(RIGS)/vllm/.installed: tests/npu_double/vllm-requirements.txt | setup
	rm -rf $(@D)
	$(INSTALL_RIG) --requirement $<
	touch $@

npu-double: $(RIGS)/cann/.built

vllm-double: npu-double $(RIGS)/vllm/.installed

demo: setup
	$(PY) -m torch_fp8_ascend demo

# Two steps run at a time, so that one fills the cores that the other leaves idle.
test: setup
	$(MAKE) --jobs=2 --output-sync $(RIGS)/clients vllm-double $(RIGS)/ascend/.installed
	$(MAKE) --jobs=2 --output-sync lint test-device test-double test-vllm ascend-check ascend-speed

quick: setup
	$(MAKE) --jobs=2 --output-sync npu-double $(RIGS)/ascend/.installed
	$(MAKE) --jobs=2 --output-sync lint quick-double quick-device quick-ascend

quick-device:
	$(PY) -m pytest -q -m 'not host' tests/backends/test_plan.py tests/released \
	    tests/ops/test_{scaled_mm,blocks,grouped,parts,quantize}.py

quick-double:
	tests/npu_double/run -m pytest -q -m 'not host' tests/ops/test_{npu,reported_faults}.py \
	    tests/lowerings/test_fusion_npu.py tests/runtime/test_refusals.py

quick-ascend:
	$(PY) -m tests.ascend_compile.check Ascend950PR_9599 core
	$(PY) -m tests.ascend_compile.check Ascend910B4 core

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

test-vllm: $(RIGS)/clients vllm-double
	$(PY) -m pytest -q -m vllm tests/serving

ascend-check: npu-double $(RIGS)/ascend/.installed
	$(PY) -m tests.ascend_compile.check

ascend-speed: npu-double $(RIGS)/ascend/.installed
	OMP_NUM_THREADS=1 $(PY) -m tests.ascend_speed $(if $(SHAPE),--shape $(SHAPE)) $(ARGS)

report-bounds: npu-double $(RIGS)/ascend/.installed
	OMP_NUM_THREADS=1 $(PY) -m tests.cli.bounds

bench: $(RIGS)/clients
	$(PY) -m benchmarks
	$(PY) -m benchmarks.generation --out build/benchmarks
