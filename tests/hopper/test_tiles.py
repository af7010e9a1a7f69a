"""Every tile of Hopper's table, with more tiles than cores. The interpreter runs them too."""

import types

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
    FP32,
    block_call,
    gemm_inputs,
    grouped_call,
    randn,
    scale,
)
from tests.planning import first_config, force, plans
from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.lowerings import buffers
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

TARGET = hopper(132)


def each_tile(*calls, with_tails=False):
    """Once for each of a tile's tails."""
    return pytest.mark.parametrize(
        ("call", "tile", "tail"),
        [
            pytest.param(call, tile, tail, id=f"{tile}-{tile.num_stages}-{tile.loop}-{tail}")
            for call in calls
            for tile in (config.tile for config in plans(TARGET, 4096, out_aligned=True, **call))
            for tail in tile.tails or [None] * (not with_tails)
        ],
    )


@pytest.fixture(autouse=True)
def as_on_hopper(monkeypatch):
    """Assembly only orders instructions and launches, as the interpreter does anyway."""
    if DEVICE == "cpu":
        import triton.language as tl
        from triton.runtime.interpreter import InterpreterBuilder

        def first_operand(builder, text, constraints, values, *rest):
            result = values[0] if values else tl.full([], 0, tl.int32).handle
            return types.SimpleNamespace(get_result=lambda index: result)

        monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", first_operand)
        monkeypatch.setattr(buffers, "is_aligned", lambda x: True)  # on a CPU, Inductor never knows


def sizes_for(monkeypatch, tile, tail):
    """Nine tiles, so that one is left for a last wave, with work for each of its parts."""
    m, n = force(monkeypatch, TARGET, tile, 4 if tail else 2, tails=(tail,) if tail else ())
    return (3 * tile.m - 3, 3 * tile.n - 8) if tail or tile.tma_store else (m, n)


def assert_ran_on(tile, tail):
    config = first_config()
    assert (str(config.tile), config.tile.loop, config.tail) == (str(tile), tile.loop, tail)
    assert config.tile.tma_store == tile.tma_store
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


@pytest.mark.parametrize("recipes", [("rowwise",) * 2, ("1x128",) * 2])
def test_groups_along_k_in_segments(monkeypatch, recipes):
    set_target(monkeypatch, TARGET, cores=2)
    call = grouped_call(1, "k", (100, 300, 0, 7), (24, 40, 410), recipes)
    assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))


@each_tile({"fast": True}, with_tails=True)
def test_a_templates_tail_has_the_epilogue_too(monkeypatch, call, tile, tail):
    def layer(tensors, column, batches):  # a row's batch is an index of the epilogue's own
        y = torch._scaled_mm(*tensors, None, None, FP32, True)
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
