"""Every tile of the chip's table, with more tiles than cores. The interpreter runs Hopper's."""

import dataclasses
import itertools
import types

import pytest
import torch

import torch_fp8_ascend as fp8
from tests import reference
from tests.blocks import block_call, grouped_call
from tests.compiling import run_compiled
from tests.devices import DEVICE, INTERPRETED, set_target
from tests.inputs import BF16, E4M3, FP32, PAIRS, gemm_inputs, randn, scale
from tests.opinfos import DEEPSEEK
from tests.reference import assert_matches, assert_same_bits
from torch_fp8_ascend import targets
from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.lowerings import layouts
from torch_fp8_ascend.ops import repeats
from torch_fp8_ascend.targets import hopper
from torch_fp8_ascend.targets.target import Needs

TARGET = hopper.hopper(132) if DEVICE == "cpu" else targets.target_for(torch.device(DEVICE, 0))
PLAIN = Needs(False, False, TARGET.descriptors, 2, False)
NEEDS = [
    dataclasses.replace(PLAIN, widen=widen, promote=promote)
    for widen, promote in itertools.product((False, True), repeat=2)
    if (TARGET.promote_every or not promote) and not (widen and TARGET.mixed_dot)
]
BLOCK_NEEDS = [dataclasses.replace(PLAIN, span=128, scales_k_contiguous=x) for x in (False, True)]


def each_tile(all_needs, in_templates=False):
    """Once for each of a tile's tails."""
    cases = {
        (tile, tail): pytest.param(needs, tile, tail, id=f"{tile}-{tail}")
        for needs in all_needs
        for tile in TARGET.tiles(needs)
        for tail in tile.tails or [None]
        if not in_templates or (tail and tile.halves == 1)
    }
    return pytest.mark.parametrize(("needs", "tile", "tail"), cases.values())


@pytest.fixture(autouse=True)
def assembly_does_nothing(monkeypatch):
    """It only orders instructions and launches, as the interpreter does anyway."""
    if DEVICE == "cpu":
        import triton.language as tl
        from triton.runtime.interpreter import InterpreterBuilder

        def first_operand(builder, text, constraints, values, *rest):
            result = values[0] if values else tl.full([], 0, tl.int32).handle
            return types.SimpleNamespace(get_result=lambda index: result)

        monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", first_operand)


def force(monkeypatch, needs, tile, tail):
    """Sizes that make nine tiles, so that one is left for a last round."""

    def only_this(asked):  # as the table has it for this output type
        if asked.widen != needs.widen:
            return TARGET.tiles(asked)  # for paths that are never reached
        asked = dataclasses.replace(asked, scales_k_contiguous=needs.scales_k_contiguous)
        same = [t for t in TARGET.tiles(asked) if (str(t), t.cost) == (str(tile), tile.cost)]
        return [dataclasses.replace(same[0], group_m=2, tails=(tail,) if tail else ())]

    set_target(monkeypatch, TARGET, cores=4 if tail else 2, tiles=only_this)
    monkeypatch.setattr(repeats, "known", {})
    rows = tile.m - 3 if tail else 5  # each part of that last tile then has work
    return 2 * tile.m + rows, 3 * tile.n - 8 if tail else 2 * tile.n + 7


def assert_ran_on(tile, tail):
    config = next(iter(repeats.known.values())).path.config
    assert (str(config.tile), config.tail) == (str(tile), tail)
    assert not tail or 0 < 9 % config.max_programs <= config.tail_tiles
    return config


@each_tile(NEEDS)
def test_every_tile(monkeypatch, needs, tile, tail):
    m, n = force(monkeypatch, needs, tile, tail)
    tensors = *gemm_inputs(m, n, 2 * tile.k + 16, PAIRS[needs.widen]), randn(n), None
    for out_dtype in (BF16, FP32, E4M3, BF16) if DEVICE == "cuda" else (BF16,):
        call = *tensors, out_dtype, not needs.promote
        assert_matches(torch._scaled_mm(*call), reference.scaled_mm(*call))
    assert assert_ran_on(tile, tail).tile.stores_tiles == tile.stores_tiles


@each_tile(BLOCK_NEEDS)
def test_every_block_tile(monkeypatch, needs, tile, tail):
    m, n = force(monkeypatch, needs, tile, tail)
    call = *block_call(1, (m, n, 400), DEEPSEEK), randn(n), None, BF16 if tail else FP32
    assert_matches(torch._scaled_mm(*call), reference.scaled_mm(*call))
    assert_ran_on(tile, tail)
    call = grouped_call(1, "m", (3, m - 3), (m, n, 144), DEEPSEEK[::-1])
    assert_matches(torch._scaled_grouped_mm(*call), reference.grouped_mm(*call))


if TARGET.descriptors:  # Ascend's tiles have no tails

    @each_tile(NEEDS, in_templates=True)
    def test_a_templates_tail_has_the_epilogue_too(monkeypatch, needs, tile, tail):
        def layer(tensors, column, batches):  # a row's batch is an index of the epilogue's own
            y = torch._scaled_mm(*tensors, None, None, FP32, not needs.promote)
            return (y * column).view(3, -1, n) * batches

        m, n = force(monkeypatch, needs, tile, tail)
        monkeypatch.setattr(layouts, "is_aligned", lambda x: True)  # on a CPU, Inductor never knows
        arguments = gemm_inputs(m, n, 400), scale(m, 1), scale(3, 1, n)
        with fp8.record() as notes, torch._inductor.config.patch(force_disable_caches=True):
            result, ran = run_compiled(layer, *arguments)
        assert (ran, notes[-1].tile) == (["template"], str(tile))
        assert_same_bits(result, layer(*arguments))

    @pytest.mark.parametrize(
        ("size", "weight", "fuses"),
        [
            ("128x256x128", "light", True),
            ("128x256x128", "medium", False),
            ("64x128x256", "medium", True),
            ("64x128x256", "heavy", False),
            ("64x64x256", "heavy", True),
        ],
    )
    def test_an_epilogue_that_would_spill_runs_on_its_own(monkeypatch, size, weight, fuses):
        def layer(tensors, gate, up):
            y = torch._scaled_mm(*tensors, None, None, BF16, True)
            light = y.sigmoid() * up
            medium = light * gate.tanh()
            heavy = medium, y.erf() * gate.exp()
            return {"light": light, "medium": medium, "heavy": heavy}[weight]

        tile = next(tile for tile in TARGET.tiles(PLAIN) if str(tile) == size)
        m, n = force(monkeypatch, PLAIN, tile, None)
        monkeypatch.setattr(layouts, "is_aligned", lambda x: True)
        tensors, gate, up = gemm_inputs(m, n, 400), *randn(2, m, n, dtype=BF16)
        with torch._inductor.config.patch(force_disable_caches=True):
            results, ran = run_compiled(layer, tensors, gate, up)
        assert ran == ["template"] + ["poi"] * (not fuses)
        torch.testing.assert_close(results, layer(tensors, gate, up))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("m", "n", "tiles"), [(5, 280, 7), (21, 100, 6)])
def test_too_few_tiles_spread_over_the_cores(monkeypatch, m, n, tiles, compile):
    def layer(*tensors):
        return torch._scaled_mm(*tensors).neg()

    stored = []
    if INTERPRETED:  # its programs run in order, so a later one would hide an overlap
        from triton.runtime.interpreter import InterpreterBuilder

        def counted(builder, pointers, values, mask, *rest):
            stored.append(mask.data.sum())
            return stock(builder, pointers, values, mask, *rest)

        stock = InterpreterBuilder.create_masked_store
        monkeypatch.setattr(InterpreterBuilder, "create_masked_store", counted)
    tile = Tile(16, 64, 128, cost=(1.0,), spread=True, pointers=True, epilogue_room=18)
    set_target(monkeypatch, cores=7, tiles=lambda needs: [tile])
    tensors = *gemm_inputs(m, n, 144), randn(n), None, FP32
    with torch._inductor.config.patch(force_disable_caches=True):
        result = run_compiled(layer, *tensors)[0] if compile else layer(*tensors)
    assert_matches(-result, reference.scaled_mm(*tensors))
    assert not INTERPRETED or (len(stored), sum(stored)) == (tiles, m * n)
