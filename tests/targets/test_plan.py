"""Which tile and switches each chip gets."""

import itertools
import math

import numpy as np
import pytest
from expecttest import assert_expected_inline

from tests.inputs import BF16, E4M3, E5M2, FP32
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.ascend import ascend_950
from torch_fp8_ascend.targets.hopper import hopper
from torch_fp8_ascend.targets.plan import Memory, candidates
from torch_fp8_ascend.targets.target import Needs

pytestmark = pytest.mark.host
ASCEND, HOPPER = ascend_950(36), hopper(132)


def plans(target, m, n=4096, k=4096, b_dtype=E4M3, out_dtype=BF16, fast=True, aligned=True):
    operands = Operand(E4M3, 1, Grid(Recipe.ROWWISE)), Operand(b_dtype, 0, Grid(Recipe.ROWWISE))
    gemm, memory = Gemm(m, n, k, *operands, out_dtype, fast), Memory(True, True, aligned)
    return candidates(target, gemm, memory, epilogue=False)


def plan(*args, **options):
    return plans(*args, **options)[0]


def tiles(target, **options):
    return " ".join(str(plan(target, m, **options).tile) for m in (1, 16, 64, 128, 512, 8192))


def test_tiles_grow_with_m():
    assert_expected_inline(
        tiles(ASCEND), """16x128x512 16x128x512 64x128x512 128x128x512 128x256x512 128x256x512"""
    )
    assert_expected_inline(
        tiles(ASCEND, out_dtype=FP32),
        """16x128x512 16x128x512 64x128x512 128x128x512 128x128x512 128x128x512""",
    )
    assert_expected_inline(
        tiles(HOPPER), """16x64x256 16x64x256 64x32x512 64x64x256 128x128x128 128x256x128"""
    )
    assert_expected_inline(
        tiles(HOPPER, fast=False),
        """16x64x256 16x64x256 32x64x256 64x64x256 128x128x256 128x128x128""",
    )


@pytest.mark.parametrize("target", [ASCEND, HOPPER], ids=lambda target: target.name)
def test_thousands_of_ms_share_a_few_kernels(target):
    assert len({plan(target, m) for m in range(1, 8193)}) <= 8


def test_only_ascend_widens_and_only_mixed_operands():
    assert plan(ASCEND, 64, b_dtype=E5M2).multiply == "widened"
    assert plan(ASCEND, 64).multiply == plan(HOPPER, 64, b_dtype=E5M2).multiply == "fp8"


def test_no_hopper_switch_reaches_ascend():
    for m in (1, 64, 8192):
        config = plan(ASCEND, m, fast=False)
        assert (config.access_a, config.promote_every, config.max_programs) == (
            "k_contiguous",
            None,
            36,
        )
        tile = config.tile
        assert not (tile.swap or tile.flatten or tile.deferred or tile.early_scales)
        assert not (config.tail or config.overlap or tile.stores_tiles)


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
    tiles = target.tiles(Needs(False, False, False, 2, False))
    for m, n in itertools.product((1, 16, 50, 128, 512, 4096), (2560, 4096, 5120, 6144, 28672)):
        chosen = shares(plan(target, m, n).tile, m, n, cores)
        assert min(chosen) > 0, (m, n)
        assert max(chosen) == min(max(shares(tile, m, n, cores)) for tile in tiles), (m, n)


def test_every_tile_that_a_version_1_tuning_file_can_name_is_still_offered():
    """By name: height, width, depth, stages and programs on a core."""
    released = {
        (HOPPER, True): "16 64 256 5 2, 32 64 256 4 2, 64 64 256 6 1, 64 128 256 4 1, 64 128 128 4 2, 64 128 128 3 3, 128 128 128 5 1, 128 256 128 3 1",
        (HOPPER, False): "16 64 256 5 2, 32 64 256 4 2, 64 64 128 6 2, 64 128 128 4 2, 64 128 128 3 3, 128 128 256 3 1, 128 128 128 3 2",
        (ASCEND, True): "16 64 512 2 1, 16 128 512 2 1, 16 256 512 2 1, 64 128 512 2 1, 64 256 512 2 1, 128 128 512 2 1, 128 256 512 2 1",
    }  # fmt: skip
    for (target, fast), names in released.items():
        tiles = target.tiles(Needs(False, not fast, target.descriptors, 2, False))
        offered = {f"{x.m} {x.n} {x.k} {x.num_stages} {len(x.cost)}" for x in tiles}
        assert offered >= set(names.split(", "))


def test_hopper_promotes_unless_allowed_not_to():
    assert plan(HOPPER, 64).promote_every is None
    assert (
        plan(HOPPER, 64, fast=False).promote_every == plan(HOPPER, 64, k=65536).promote_every == 128
    )


def test_only_a_long_decode_sum_on_an_idle_chip_is_split():
    for target in (ASCEND, HOPPER):
        for n in (1, 16, 48, 256):
            config = plan(target, 16, n, k=16384)
            assert 1 < config.splits <= target.cores // config.tile.count(16, n)
        for m, n, k in ((17, 256, 16384), (16, 16384, 16384), (16, 256, 4096)):
            assert plan(target, m, n, k).splits == 1


def test_ascend_splits_only_tiles_whose_parts_fit_on_chip():
    configs = plans(ASCEND, 16, n=256, k=16384)
    assert {(x.tile.m, x.tile.n) for x in configs if x.splits > 1} == {(16, 64), (16, 128)}
    assert any(x.tile.m == 64 for x in configs)


def test_descriptors_need_alignment():
    assert plan(HOPPER, 64).access_b == "descriptor"
    assert plan(HOPPER, 64, aligned=False).access_b == "k_contiguous"
