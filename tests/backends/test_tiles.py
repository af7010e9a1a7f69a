"""Every tile of the Ascend chips' tables, with more tiles than cores."""

import dataclasses

import pytest
import torch

from tests.compiling import run_compiled
from tests.devices import DEVICE, INTERPRETED, set_target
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
)
from tests.planning import first_config, force, plans
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.ascend.target import ascend_910b, ascend_950
from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

PORTABLE = dataclasses.replace(ascend_950(36), self_check=False)
TARGET = (
    backends.target_for(torch.empty(0, device=DEVICE).device)
    if DEVICE == "npu"
    else ascend_910b(20)
)


def each_tile(**call):
    tiles = [config.tile for config in plans(TARGET, 4096, **call)]
    tiles = [tile for tile in tiles if not tile.suffix]  # test_forms.py has the others
    return [pytest.param(call, tile, id=f"{tile}-{call.get('b', '')}") for tile in tiles]


@pytest.mark.parametrize(("call", "tile"), each_tile() + each_tile(b=E5M2))
def test_every_tile(monkeypatch, call, tile):
    m, n = force(monkeypatch, TARGET, tile)
    call = *gemm_inputs(m, n, 2 * tile.k + 16, (E4M3, call.get("b", E4M3))), randn(n), None, BF16
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert str(first_config().tile) == str(tile)


@pytest.mark.parametrize(("call", "tile"), each_tile(recipes=DEEPSEEK))
def test_every_block_tile(monkeypatch, call, tile):
    m, n = force(monkeypatch, TARGET, tile)
    call = *block_call(1, (m, max(n, 135), 400), DEEPSEEK), randn(max(n, 135)), None, FP32
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert str(first_config().tile) == str(tile)
    call = grouped_call(1, "m", (3, m - 3), (m, n, 144), DEEPSEEK[::-1])
    assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))


@pytest.mark.parametrize(("call", "tile"), each_tile(recipes=MX))
def test_every_mx_tile(monkeypatch, call, tile):
    m, n = force(monkeypatch, dataclasses.replace(TARGET, scaled_dot=False), tile)
    call = *block_call(1, (m, n, 64), MX, "pairs"), randn(n), None, FP32
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert str(first_config().tile) == str(tile)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("m", "n", "tiles"), [(5, 280, 7), (21, 100, 6)])
def test_too_few_tiles_are_balanced_over_the_cores(monkeypatch, m, n, tiles, compile):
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
    tile = Tile(16, 64, 128, cost=(1.0,), balanced=True, epilogue_room=18)
    set_target(monkeypatch, PORTABLE, cores=7, tiles=lambda *_: [tile])
    tensors = *gemm_inputs(m, n, 144), randn(n), None, FP32
    with torch._inductor.config.patch(force_disable_caches=True):
        result = run_compiled(layer, *tensors)[0] if compile else layer(*tensors)
    assert_matches(-result, oracle.scaled_mm(*tensors))
    assert not INTERPRETED or (len(stored), sum(stored)) == (tiles, m * n)
