"""Fits each part of the double as the script imports what it stands behind.

Nothing is imported for the script, so its own import order is the one under test.
"""

import atexit
import functools
import gc
import importlib
import runpy
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
after_import = runpy.run_path(str(ROOT / "_torch_fp8_ascend_startup.py"))["after_import"]

# Collecting torch's objects, as it is imported and at exit, takes a quarter of a short run.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

for watched, part in {
    "torch_npu": "npu_double.aten",
    "npu_double.aten": "npu_double.collectives",
    "triton": "npu_double.kernels",
    "torch_npu._inductor": "npu_double.inductor",
    "torchvision.extension": "vllm_double.vision",
    "vllm": "vllm_double.host",
}.items():
    after_import(watched, functools.partial(importlib.import_module, part))
