"""Flags between cores, and calls of several launches, with no compiler."""

import pytest

from tests.ascend_speed import bounds
from tests.ascend_speed.costs import Memref, transfer
from tests.ascend_speed.ir import ModelError
from tests.ascend_speed.pipes import CUBE, SIBLINGS, VECTORS, Barrier, Busy, Set, Wait, finish
from tests.ascend_speed.rates import CHIPS, pessimistic

pytestmark = pytest.mark.host

CHIP = CHIPS["950"]
IDLE = "func.func @idle(%arg0: i32, %arg1: i32, %arg2: i32) attributes {hacc.entry} {\nreturn\n}"


def test_pipes_overlap_until_a_barrier():
    assert finish({CUBE: [Busy("MTE2", 5), Busy("M", 3)]}) == 5
    assert finish({CUBE: [Busy("MTE2", 5), Barrier(), Busy("M", 3)]}) == 8


def test_the_cube_waits_for_the_slower_vector_core():
    cube = [Busy("FIX", 10), Set("FIX", 0, True), Wait("FIX", 1, True), Busy("FIX", 10)]
    vectors = [[Wait("V", 0, True), Busy("V", cycles), Set("V", 1, True)] for cycles in (3, 7)]
    assert finish({CUBE: cube} | dict(zip(VECTORS, vectors, strict=True))) == 27


def test_a_flag_that_is_never_set_is_an_error():
    with pytest.raises(ModelError, match="waits for a flag"):
        finish({CUBE: [Wait("FIX", 0, True)], VECTORS[0]: [Busy("V", 1)]})


def test_transfers():
    sums, half = Memref("cc", 32, 2048), Memref("ub", 32, 1024)
    assert transfer(CHIP, "fixpipe_dual", sums, half).cycles == 8192 / 256
    assert transfer(pessimistic(CHIP, ["l0c"]), "fixpipe_dual", sums, half).cycles == 8192 / 128
    assert transfer(CHIP, "load", Memref("gm", 32, 1024, is_strided=True), half).cycles == 1024


def unpack_then_multiply(scratch, vendor_ops=()):
    sizes = ("input", 1600), ("scratch", scratch), ("input", 320), ("output", 480)
    views = [(0, 1600), (1, scratch)], [(0, 1600), (1, scratch), (2, 320), (3, 480)]
    return {
        "buffers": [{"role": role, "bytes": size} for role, size in sizes],
        "launches": [{"views": each, "arguments": {}, "grid": [1, 1, 1]} for each in views],
        "vendor_ops": vendor_ops,
    }


@pytest.mark.parametrize(("scratch", "spilt"), [(3200, 0), (CHIP.l2_bytes + 1200, 1200)])
def test_every_launch_counts_and_only_scratch_beyond_l2_crosses_hbm(scratch, spilt):
    call = unpack_then_multiply(scratch)
    found = bounds.call_bounds(call, [{"ir": IDLE, "parameters": []}] * 2, CHIP)
    nanoseconds = [bound.cycles / 1.8 for bound in found]
    assert nanoseconds == pytest.approx([(1600 + spilt) / 1600, (800 + spilt) / 1600])
    assert bounds.percent(call, found, "HBM", CHIP) == pytest.approx(
        100 * 2400 / (2400 + 2 * spilt)
    )


def test_a_bound_beyond_the_peak_is_an_error():
    with pytest.raises(ModelError, match="less than the call's work"):
        bounds.percent({"macs": 36 * 8192 * 2}, [bounds.Bound(1, {})], "cube", CHIP)


def test_work_outside_the_kernels_is_an_error():
    with pytest.raises(ModelError, match=r"aten\.clone"):
        bounds.call_bounds(unpack_then_multiply(0, ["aten.clone"]), [], CHIP)


def test_the_two_vector_cores_can_meet_without_the_cube():
    meet = [Set("V", 14, SIBLINGS), Wait("S", 14, SIBLINGS)]
    steps = {VECTORS[0]: [Busy("V", 30), *meet], VECTORS[1]: [*meet, Busy("V", 5)], CUBE: []}
    assert finish(steps) == 35
