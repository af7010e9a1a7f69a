"""Every tile of Hopper's table, with more tiles than cores. The interpreter runs them too."""

from dataclasses import replace

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.compiling import run_compiled
from tests.devices import DEVICE, set_target
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    E5M2,
    FP32,
    MX,
    block_call,
    gemm_inputs,
    grouped_call,
    randn,
    rng,
    scale,
)
from tests.planning import first_config, force, plans
from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.runtime import launch_cache
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.formats import assert_matches
from torch_fp8_ascend.testing.gemms import Gemms
from torch_fp8_ascend.testing.mlps import Mlps

TARGET = hopper(132)


def each_tile(*calls, with_tails=False):
    """Once for each of a tile's tails."""
    return pytest.mark.parametrize(
        ("call", "tile", "tail"),
        [
            pytest.param(
                call, tile, tail, id=f"{tile}-{tile.num_stages}-{tile.loop}{tile.suffix}-{tail}"
            )
            for call in calls
            for tile in (config.tile for config in plans(TARGET, 4096, out_aligned=True, **call))
            for tail in tile.tails or [None] * (not with_tails)
        ],
    )


def sizes_for(monkeypatch, tile, tail):
    """Nine tiles, so that one is left for a last wave, with work for each of its parts."""
    m, n = force(monkeypatch, TARGET, tile, 4 if tail else 2, tails=(tail,) if tail else ())
    return (3 * tile.m - 3, 3 * tile.n - 8) if tail or tile.tma_store else (m, n)


def assert_ran_on(tile, tail):
    config = first_config()
    assert (str(config.tile), config.tile.loop, config.tail) == (str(tile), tile.loop, tail)
    assert (config.tile.tma_store, config.tile.suffix) == (tile.tma_store, tile.suffix)
    assert not tail or 0 < 9 % config.max_programs <= config.tail_tiles


@each_tile({"fast": True}, {"fast": False})
def test_every_tile(monkeypatch, call, tile, tail):
    m, n = sizes_for(monkeypatch, tile, tail)
    tensors = *gemm_inputs(m, n, 2 * tile.k + 16), randn(n), None
    for out_dtype in (BF16, FP32, E4M3, BF16) if DEVICE == "cuda" else (BF16,):
        arguments = *tensors, out_dtype, call["fast"]
        assert_matches(torch._scaled_mm(*arguments), oracle.scaled_mm(*arguments))
    assert_ran_on(tile, tail)


@each_tile({"recipes": DEEPSEEK}, {"recipes": DEEPSEEK, "scales_k_major": True})
def test_every_block_tile(monkeypatch, call, tile, tail):
    m, n = sizes_for(monkeypatch, tile, tail)
    given = block_call(1, (m, n, 400), DEEPSEEK, reverse="scales_k_major" not in call)
    arguments = *given, randn(n), None, BF16 if tile.tma_store else FP32
    assert_matches(torch._scaled_mm(*arguments), oracle.scaled_mm(*arguments))
    assert_ran_on(tile, tail)
    arguments = grouped_call(1, "m", (3, m - 3), (m, n, 144), DEEPSEEK[::-1])
    assert_matches(torch._scaled_grouped_mm(*arguments), oracle.grouped_mm(*arguments))


@each_tile({"recipes": MX, "scales_k_major": True, "scales_in_fours": True})
def test_every_mx_tile(monkeypatch, call, tile, tail):
    """A probe's scales come from both ends of their range, so its tiles are redone."""
    force(monkeypatch, TARGET, tile)
    m = max(tile.m + 3, 130 * tile.unpacks)
    pairs = Gemms(m, tile.n + 8, 384, MX, ("pairs",) * 2, bias=FP32)
    swizzled = replace(pairs, layouts=("swizzled",) * 2, dtypes=(E4M3, E5M2), out=FP32)
    for gemms, kind in (pairs, "codes"), (swizzled, "coarse"), (pairs, "probe"):
        case = gemms.draw(rng(), kind).on(DEVICE)
        case.check(case())
    assert_ran_on(tile, tail)


@pytest.mark.parametrize(
    ("gemms", "loop"),
    [
        (Gemms(3, 72, 4224, DEEPSEEK, bias=FP32), "deferred"),
        (Gemms(50, 72, 4240, DEEPSEEK, out=E4M3, scale_result=True), "deferred"),
        (Gemms(3, 72, 4224, MX, ("pairs",) * 2), "diagonal"),
        (Gemms(50, 264, 1664, MX, v2=True), "folding"),
        (
            Gemms(
                3,
                72,
                1152,
                ("tensorwise", "1x32"),
                ("pairs",) * 2,
                "weight-only",
                dtypes=(BF16, E4M3),
            ),
            "folding",
        ),
    ],
    ids=str,
)
def test_split_k_with_a_ragged_last_part(monkeypatch, gemms, loop):
    set_target(monkeypatch, TARGET, cores=6)
    monkeypatch.setattr(launch_cache, "entries", {})
    for _ in range(2):  # the second is a replay
        case = gemms.draw(rng(), "normal").on(DEVICE)
        case.check(case())
    assert first_config().split_k > 1 and first_config().tile.loop == loop


@pytest.mark.parametrize("kind", ["normal", "probe"])
def test_split_k_on_an_unpacked_input(monkeypatch, kind):
    """A probe's extreme scales make the last launch redo it, which must not be split."""
    offered = plans(TARGET, 50, recipes=MX, scales_in_fours=True)
    force(monkeypatch, TARGET, next(x.tile for x in offered if "input" in x.tile.suffix))
    for _ in range(2):  # the second is a replay
        case = Gemms(50, 136, 1152, MX, ("pairs",) * 2, bias=FP32).draw(rng(), kind).on(DEVICE)
        case.check(case())
    assert (first_config().split_k, first_config().tile.suffix) == (2, ", input unpacked")


def test_mx_scales_that_do_not_start_a_word_are_read_as_bytes(monkeypatch):
    set_target(monkeypatch, TARGET)
    monkeypatch.setattr(launch_cache, "entries", {})
    case = Gemms(3, 40, 128, MX, v2=True, style_rest=Style("rows", "odd")).draw(rng()).on(DEVICE)
    case.check(case())
    assert first_config().tile.loop == "portable"


@pytest.mark.parametrize(
    ("gemms", "recipe"),
    [
        (Gemms(3, 2 * 256, 400, DEEPSEEK), "1x128"),
        (Gemms(3, 2 * 72, 256, MX, ("pairs",) * 2), "1x32"),
        (Gemms(1, 2 * 72, 128, MX, ("pairs",) * 2, "quantized"), "1x32"),
        (Gemms(19, 2 * 136, 400, bias=BF16), None),
    ],
    ids=["128-block", "MX", "MX, which quantises its input", "rowwise"],
)
def test_a_gated_decode_is_one_template(monkeypatch, gemms, recipe):
    set_target(monkeypatch, TARGET)
    mlp = Mlps(gemms, True, recipe, E4M3)
    case = mlp.draw(rng()).on(DEVICE)
    with torch._inductor.config.patch(force_disable_caches=True):
        results, ran = run_compiled(lambda *args: case.op(*args), *case.args)
    mlp.check(case, results if recipe else [results])
    assert ran == ["template"]


@pytest.mark.parametrize("recipes", [("rowwise",) * 2, ("1x128",) * 2])
def test_groups_along_k_in_segments(monkeypatch, recipes):
    set_target(monkeypatch, TARGET, cores=2)
    call = grouped_call(1, "k", (100, 300, 0, 7), (24, 40, 410), recipes)
    assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))


@each_tile({"fast": True}, {"fast": False}, with_tails=True)
def test_a_templates_tail_has_the_epilogue_too(monkeypatch, call, tile, tail):
    def layer(tensors, column, batches):  # a row's batch is an index of the epilogue's own
        y = torch._scaled_mm(*tensors, None, None, FP32, call["fast"])
        return (y * column).view(3, -1, n) * batches

    m, n = sizes_for(monkeypatch, tile, tail)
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

    tile = next(x.tile for x in plans(TARGET, 4096) if str(x.tile) == size)
    m, n = force(monkeypatch, TARGET, tile, tails=())
    tensors, gate, up = gemm_inputs(m, n, 400), *randn(2, m, n, dtype=BF16)
    with torch._inductor.config.patch(force_disable_caches=True):
        results, ran = run_compiled(layer, tensors, gate, up)
    assert ran == ["template"] + ["poi"] * (not fuses)
    torch.testing.assert_close(results, layer(tensors, gate, up))
