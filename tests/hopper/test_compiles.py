"""Triton's own compiler for Hopper needs no GPU."""

import sys

import pytest
import torch
from torch._inductor.utils import fresh_cache

from tests.compiling import run_compiled
from tests.devices import set_target
from tests.inputs import BF16, DEEPSEEK, block_call
from tests.processes import ROOT, run
from torch_fp8_ascend.backends.hopper.target import hopper


@pytest.mark.host
def test_mixtures_and_dense_gemms_compile_and_fit_shared_memory():
    done = run(sys.executable, "-m", "tests.hopper.offline", cwd=ROOT)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels, most = map(int, done.stdout.split())
    assert kernels == 4 + 5 + 4 + 3 * 3 + 2 and most <= 227 * 1024


@pytest.mark.no_cuda
def test_a_template_whose_last_step_is_half_empty_compiles(monkeypatch, tmp_path):
    """Its K is a constant, so Triton knows that a product is not needed."""
    set_target(monkeypatch, hopper(132))
    with fresh_cache(dir=tmp_path, delete=False):
        run_compiled(
            lambda *x: torch._scaled_mm(*x, out_dtype=BF16), *block_call(1, (3, 64, 384), DEEPSEEK)
        )
    texts = {str(path): path.read_text() for path in tmp_path.rglob("*.py")}
    kernels = [k for k, x in texts.items() if "def triton_tem" in x and "def call(" not in x]
    assert "deferred_block_loop" in texts[kernels[0]]
    done = run(sys.executable, "-m", "tests.hopper.templates", *kernels, cwd=ROOT)
    assert done.returncode == 0 and int(done.stdout) <= 227 * 1024, done.stderr[-3000:]
