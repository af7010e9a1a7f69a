"""Triton's own compiler for Hopper needs no GPU."""

import sys

import pytest

from tests.processes import ROOT, run


@pytest.mark.host
def test_mixtures_and_dense_gemms_compile_and_fit_shared_memory():
    done = run(sys.executable, "-m", "tests.hopper.offline", cwd=ROOT)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels, most = map(int, done.stdout.split())
    assert kernels == 4 + 5 + 4 + 2 and most <= 227 * 1024
