"""Which tile and switches the Ascend 950 gets."""

import itertools
import math

import numpy as np
import pytest
from expecttest import assert_expected_inline

from tests.inputs import DEEPSEEK, E5M2, FP32, MX
from tests.planning import plan, plans, tiles_by_m, tuning_names
from torch_fp8_ascend.backends.ascend.target import ascend_910b, ascend_950
from torch_fp8_ascend.runtime.paths import Path

pytestmark = pytest.mark.host
ASCEND, A910B = ascend_950(36), ascend_910b(20)


def test_tiles_grow_with_m():
    assert_expected_inline(
        tiles_by_m(ASCEND),
        """16x128x512 16x128x512 64x128x512 128x128x512 128x256x512 128x256x512""",
    )
    assert_expected_inline(
        tiles_by_m(ASCEND, out=FP32),
        """16x128x512 16x128x512 64x128x512 128x128x512 128x128x512 128x128x512""",
    )


def test_only_mixed_operands_are_upcast():
    assert (plan(ASCEND, 64, b=E5M2).multiply, plan(ASCEND, 64).multiply) == ("upcast", "fp8")


def shares(tile, m, n, cores):
    """The rows of A and B that each core loads, dealing out the tiles one by one."""
    down, across = math.ceil(m / tile.m), math.ceil(n / tile.n)
    across = max(across, min(cores // down, 2 * n // tile.n))
    widths = [16 * len(units) for units in np.array_split(range(n // 16), across)]
    loads = np.tile(widths, down) + tile.m
    return [loads[core::cores].sum() for core in range(cores)]


@pytest.mark.parametrize("cores", [28, 32, 36])
def test_the_950s_tile_gives_every_core_work_and_moves_the_fewest_bytes(cores):
    target = ascend_950(cores)
    tiles = [config.tile for config in plans(target, 4096)]
    for m, n in itertools.product((1, 16, 50, 128, 512, 4096), (2560, 4096, 5120, 6144, 28672)):
        chosen = shares(plan(target, m, n).tile, m, n, cores)
        assert min(chosen) > 0, (m, n)
        assert max(chosen) == min(max(shares(tile, m, n, cores)) for tile in tiles), (m, n)


def test_every_tile_that_a_version_1_tuning_file_can_name_is_still_offered():
    released = "16 64 512 2 1, 16 128 512 2 1, 16 256 512 2 1, 64 128 512 2 1, 64 256 512 2 1, 128 128 512 2 1, 128 256 512 2 1"
    assert tuning_names(plans(ASCEND, 64)) >= set(released.split(", "))


def test_thousands_of_ms_share_a_few_kernels():
    assert len({plan(ASCEND, m) for m in range(1, 8193)}) <= 8


def test_only_a_long_decode_on_an_idle_chip_has_split_k():
    for n in (1, 16, 48, 256):
        config = plan(ASCEND, 16, n, k=16384)
        assert 1 < config.split_k <= ASCEND.cores // config.tile.count(16, n)
    for m, n, k in ((17, 256, 16384), (16, 16384, 16384), (16, 256, 4096)):
        assert plan(ASCEND, m, n, k).split_k == 1


def test_only_tiles_whose_partial_results_fit_on_chip_are_split():
    configs = plans(ASCEND, 16, n=256, k=16384)
    assert {(x.tile.m, x.tile.n) for x in configs if x.split_k > 1} == {(16, 64), (16, 128)}
    assert any(x.tile.m == 64 for x in configs)


@pytest.mark.parametrize(
    ("target", "call"),
    [(ASCEND, {"b": E5M2}), (ASCEND, {"recipes": MX}), (A910B, {}), (A910B, {"recipes": DEEPSEEK})],
)
def test_only_a_large_gemm_with_bounded_scratch_is_unpacked(target, call):
    assert plan(target, 4096, **call).tile.unpacks
    assert not plan(target, 128, 128, 128, **call).tile.unpacks
    for size in ((127, 4096, 4096), (4096, 2**17 - 4095, 4096)):
        assert not any(x.tile.unpacks for x in plans(target, *size, **call))
    assert plan(target, 4096, 2**17 - 4096, **call).tile.unpacks  # 1 GiB


def test_fp32_scales_are_folded_only_for_fast_accumulation():
    assert not any(x.tile.unpacks for x in plans(A910B, 4096, recipes=DEEPSEEK, fast=False))


def test_a_form_that_wins_at_an_assumed_rate_is_left_to_tune():
    names = [Path("triton", x).name for x in plans(ASCEND, 4096, recipes=DEEPSEEK)]
    assert names[0] == "fp8 128x128x128, 2 stages, 1 a core"
    assert "fp8 256x128x128, 2 stages, 1 a core, no-limit buffers" in names
