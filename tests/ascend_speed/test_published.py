"""No published measurement may be faster than its bound, as a whole or on any pipe.

The kernels that were timed are Huawei's, in C++. Ours have the same tiles, types and cores, so
they move the same bytes. This catches a rate that is too low. It cannot catch one that is too high.

The figures are from github.com/cannmirror/pto-isa at defdb75, under kernels/manual:
a5/matmul_mxfp8_performance/README.md and a2a3/gemm_performance/README.md.
"""

from dataclasses import replace

import pytest

from tests.ascend_compile.rig import A910B, A950
from tests.ascend_speed import probes
from tests.ascend_speed.bounds import launch_bound
from tests.ascend_speed.rates import CHIPS, pessimistic

pytestmark = pytest.mark.host

PIPES = "cube M", "cube MTE1", "cube MTE2", "cube FIX"
# By M = N = K: the microseconds, and the percent of them for which each of PIPES was busy.
MXFP8_ON_A_950 = {
    2048: (38.3, 58.2, 35.1, 84.6, 7.3),
    4096: (187.9, 87.7, 54.2, 96.3, 5.3),
    6144: (602.0, 91.6, 57.3, 98.2, 3.5),
    8192: (1474.9, 90.1, 56.2, 99.6, 2.6),
}
FP16_ON_AN_A3 = {
    1536: (38.8, 54.5, 42.2, 72.2, 7.7),
    3072: (206.7, 79.0, 62.0, 90.9, 5.8),
    6144: (1506.0, 86.7, 68.1, 95.2, 3.1),
    7680: (3168.0, 80.6, 63.0, 98.4, 2.4),
}
# Neither page gives a clock, so each chip has its family's fastest. An A3 has the 910B's cores.
THEIR_950 = replace(CHIPS["950"], cores=32)
THEIR_A3 = replace(CHIPS["910B"], cores=24, ghz=1.85)


def beaten(text, chip, published):
    """The sizes and pipes at which the chip was faster than the model allows."""
    for size, (time, *shares) in published.items():
        bound = launch_bound(text, [None] * 4 + [size] * 3, [chip.cores, 1, 1], chip)
        least = bound.busy | {"all": bound.cycles}
        for pipe, share in zip(("all", *PIPES), (100, *shares), strict=True):
            if time * share / 100 < chip.microseconds(least[pipe]):
                yield size, pipe


def test_mxfp8_on_a_950():
    text = probes.final_ir(A950, it=probes.gemm("fp8e4nv", "bf16", (128, 256, 512), "mx"))["it"]
    assert not list(beaten(text, THEIR_950, MXFP8_ON_A_950))
    assert (4096, "all") in beaten(text, pessimistic(THEIR_950, ["l2"]), MXFP8_ON_A_950)


def test_fp16_on_an_a3():
    text = probes.final_ir(A910B, it=probes.gemm("fp16", "fp32", (128, 256, 256)))["it"]
    assert not list(beaten(text, THEIR_A3, FP16_ON_AN_A3))
    assert (6144, "cube M") in beaten(text, replace(THEIR_A3, ghz=1.5), FP16_ON_AN_A3)
