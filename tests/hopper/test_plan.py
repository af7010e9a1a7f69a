"""Which tile and switches Hopper gets."""

import itertools

import pytest
from expecttest import assert_expected_inline

from tests.inputs import DEEPSEEK, E5M2, MX
from tests.planning import plan, plans, tiles_by_m, tuning_names
from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.backends.planner import plan_rows

pytestmark = pytest.mark.host
HOPPER = hopper(132)


def test_tiles_grow_with_m():
    assert_expected_inline(
        tiles_by_m(HOPPER), """16x64x256 16x64x256 64x32x512 64x64x256 128x128x128 128x256x128"""
    )
    assert_expected_inline(
        tiles_by_m(HOPPER, fast=False),
        """16x64x256 16x64x256 32x64x256 64x64x256 128x128x256 128x128x128""",
    )


def test_mixed_operands_are_not_upcast():
    assert plan(HOPPER, 64, b=E5M2).multiply == "fp8"


def test_every_tile_that_a_version_1_tuning_file_can_name_is_still_offered():
    released = {
        True: "16 64 256 5 2, 32 64 256 4 2, 64 64 256 6 1, 64 128 256 4 1, 64 128 128 4 2, 64 128 128 3 3, 128 128 128 5 1, 128 256 128 3 1",
        False: "16 64 256 5 2, 32 64 256 4 2, 64 64 128 6 2, 64 128 128 4 2, 64 128 128 3 3, 128 128 256 3 1, 128 128 128 3 2",
    }
    for fast, names in released.items():
        assert tuning_names(plans(HOPPER, 64, fast=fast)) >= set(names.split(", "))
    blocks = {"16 64 128 5 2", "64 64 128 6 2", "64 128 128 4 2", "128 128 128 3 2"}
    for layout in ({}, {"scales_k_major": True}):
        assert tuning_names(plans(HOPPER, 64, recipes=DEEPSEEK, **layout)) >= blocks
    mx = plans(HOPPER, 64, recipes=MX, scales_in_fours=True)
    assert tuning_names(mx) >= {"16 64 32 4 2", "64 128 32 4 2"}


@pytest.mark.parametrize(("recipes", "span"), [(DEEPSEEK, 128), (MX, 32)])
def test_a_step_of_a_portable_loop_is_one_block(recipes, span):
    """It takes one scale for each step, so a longer step would give wrong numbers."""
    flags = "aligned", "a_computed", "scales_k_major", "scales_in_fours"
    for m, values in itertools.product((1, 16, 4096), itertools.product((False, True), repeat=4)):
        configs = plans(HOPPER, m, recipes=recipes, **dict(zip(flags, values, strict=True)))
        tiles = [x.tile.exact if x.tile.unpacks else x.tile for x in configs]
        assert {x.k for x in tiles if x.loop == "portable"} == {span}


def test_mx_goes_from_diagonal_to_folding_to_unpacked():
    ms = 1, 16, 64, 128, 4096
    tiles = [plan(HOPPER, m, recipes=MX, scales_in_fours=True).tile for m in ms]
    assert_expected_inline(
        " ".join(f"{x} {x.suffix[2:] or x.loop}," for x in tiles),
        """4x64x256 diagonal, 16x64x128 diagonal, 64x128x128 folding, 128x128x128 input unpacked, 128x256x64 unpacked,""",
    )


def test_it_promotes_unless_allowed_not_to():
    assert not plan(HOPPER, 64).promote
    assert plan(HOPPER, 64, fast=False).promote and plan(HOPPER, 64, k=65536).promote


def test_tma_needs_alignment():
    assert plan(HOPPER, 64).tile.tma_load and not plan(HOPPER, 64, aligned=False).tile.tma_load


def test_thousands_of_ms_share_a_few_kernels():
    assert len({plan(HOPPER, m) for m in range(1, 8193)}) <= 8


def test_only_a_long_decode_on_an_idle_chip_has_split_k():
    for n in (1, 16, 48, 256):
        config = plan(HOPPER, 16, n, k=16384)
        assert 1 < config.split_k <= HOPPER.cores // config.tile.count(16, n)
    for m, n, k in ((17, 256, 16384), (16, 16384, 16384), (16, 256, 2048), (16, 4096, 16384)):
        assert plan(HOPPER, m, n, k).split_k == 1


@pytest.mark.parametrize("m", [16, 52])
def test_a_block_decode_is_split_until_a_third_of_the_cores_would_be_idle(m):
    splits = [plan(HOPPER, m, n, 25600, recipes=DEEPSEEK).split_k for n in (5120, 6144)]
    assert splits == [3, 1]


def test_only_a_decode_that_leaves_room_launches_the_next_kernel_early():
    sizes = (16, 8192, 4096), (16, 2560, 9728), (16, 19456, 2560), (64, 4096, 4096)
    assert [plan(HOPPER, *x).launches_next for x in sizes] == [True, True, False, False]


def test_the_widest_mlps_rows_are_held_whole_and_longer_ones_take_shorter_steps():
    configs = [plan_rows(HOPPER, k, tensorwise=False) for k in (28672, 53248, None)]
    assert [(x.whole_row, x.k) for x in configs] == [(True, 32768), *[(False, 16384)] * 2]
