"""Grouped GEMMs, beyond the OpInfos: bad offsets, layouts, and other back ends' spellings."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, needs_hardware, refusal
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    FP4,
    FP32,
    LAYOUTS,
    MX,
    NV,
    grouped_call,
    matrix,
    meaning,
    randn,
)
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

ROWS = "rowwise", "rowwise"
SHAPES = {"m": (40, 24, 64), "n": (24, 40, 64), "k": (24, 24, 40)}


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32).to(DEVICE)


@pytest.mark.parametrize("cut", SHAPES)
@pytest.mark.parametrize("ends", [(30, 10, 35), (-5, 2**31 - 1, 7), (-(2**31), 41, 9999)])
def test_bad_offsets_are_clamped(cut, ends):
    """The interpreter would crash, or read NaN, if an address left its tensor."""
    *tensors, _ = grouped_call(1, cut, (10, 10, 20), SHAPES[cut], DEEPSEEK)
    call = *tensors, offsets(*ends), None, None, FP32
    assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))


@pytest.mark.parametrize("cut", ["m", "k"])
def test_swizzled_scales_too_short_for_their_offsets_give_nan(cut):
    *tensors, _ = grouped_call(1, cut, (40, 0), SHAPES[cut], MX, "swizzled")
    result = values(torch._scaled_grouped_mm(*tensors, offsets(32, 40)))
    first, second = (result[:32], result[32:]) if cut == "m" else result
    assert np.isfinite(first).all() and np.isnan(second).all()


def test_an_empty_group_ignores_its_scales():
    a, b, scale_a, scale_b, offs = grouped_call(1, "k", (0, 40), SHAPES["k"], ROWS)
    scale_a[:24], scale_b[:24] = float("inf"), float("nan")
    result = values(torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs))
    assert (result[0] == 0).all() and np.isfinite(result[1]).all()


def test_no_groups():
    a, b, scale_a, scale_b, offs = grouped_call(1, "m", (40,), SHAPES["m"], ROWS)
    assert (values(torch._scaled_grouped_mm(a, b[:0], scale_a, scale_b[:0], offs[:0])) == 0).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_may_have_any_strides(layout):
    *_, scale_a, scale_b, offs = grouped_call(1, "m", (17, 23), SHAPES["m"], ROWS)
    experts = matrix(layout, 4 * 24, 64, E4M3).unflatten(0, (4, 24))[1::2]
    call = matrix(layout, 40, 64, E4M3), experts.mT, scale_a, scale_b, offs, None, None, FP32
    assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))


def test_weight_gradients_from_row_major_activations():
    *_, scale_a, scale_b, offs = grouped_call(1, "k", (150, 170), (24, 40, 320), MX, "swizzled")
    call = randn(320, 24, dtype=E4M3).t(), randn(320, 40, dtype=E4M3), scale_a, scale_b, offs
    assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))


def test_torch_npus_spelling_of_mx():
    a, b, scale_a, scale_b, offs = grouped_call(1, "m", (40,), SHAPES["m"], MX, "pairs")
    sides = [scale_a], [1], [], [scale_b[0]], [1], []
    result = torch._scaled_grouped_mm_v2(a, b, *sides, offs, None, BF16, (1,))
    assert_matches(result, oracle.grouped_mm(a, b, scale_a, scale_b, offs))


def test_torch_npus_spelling_of_the_contraction_of_two_stacks():
    call = *grouped_call(2, None, (0, 0), (24, 24, 24), ROWS), None, BF16
    result = torch._scaled_grouped_mm_v2(*call, (2,))
    assert_matches(result, oracle.grouped_mm_v2(*call))


@pytest.mark.parametrize("force", ["", "torch"])
@pytest.mark.parametrize("recipes", [MX, NV])
def test_fp4_along_k(monkeypatch, recipes, force):
    monkeypatch.setenv("TORCH_FP8_ASCEND_FORCE", force)
    call = grouped_call(2, "k", (96, 0, 160, 38), (24, 40, 320), recipes, "swizzled", (FP4, FP4))
    with fp8.record() as notes:
        assert_matches(torch._scaled_grouped_mm_v2(*call), oracle.grouped_mm_v2(*call))
    assert notes[0].path == (force or "triton")


def test_an_offset_that_splits_a_byte_gives_nan_and_plain_fp4_scales_are_refused():
    how = (64, 32, 32), (24, 24, 128), MX
    *call, _ = grouped_call(2, "k", *how, "swizzled", (FP4, FP4))
    result = values(torch._scaled_grouped_mm_v2(*call, offsets(64, 65, 128)))
    assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()
    call = grouped_call(2, "k", *how, "strided", (FP4, FP4))
    assert "need swizzled scales" in refusal(torch._scaled_grouped_mm_v2, *call)


def test_quantised_experts_through_the_functional_api_compiled_with_any_token_count():
    def experts(x, w, offs):
        (a, scale_a), (b, scale_b) = fp8.quantize(x, "1x128"), fp8.quantize(w, "128x128")
        kinds = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        out = F.scaled_grouped_mm(a, b.mT, scale_a, kinds[0], scale_b.mT, kinds[1], offs=offs)
        return out, a, b, scale_a, scale_b

    layer, w = compiled(experts), randn(2, 140, 160)
    for tokens in (9, 40):
        x, offs = randn(tokens, 160), offsets(4, tokens)
        torch._dynamo.mark_dynamic(x, 0)
        result, a, b, *grids = layer(x, w, offs)
        scales = [
            meaning(grid, oracle.per_element(values(grid), recipe, data.shape))
            for grid, recipe, data in zip(grids, DEEPSEEK, (a, b), strict=True)
        ]
        assert_matches(result, oracle.grouped_mm(a, b.mT, *scales, offs))


@needs_hardware
def test_a_captured_graph_follows_new_offsets():
    *tensors, offs = grouped_call(1, "m", (17, 23), SHAPES["m"], ROWS)
    torch._scaled_grouped_mm(*tensors, offs)
    backend = torch.get_device_module(DEVICE)
    graph = backend.CUDAGraph() if DEVICE == "cuda" else backend.NPUGraph()
    with backend.graph(graph):
        result = torch._scaled_grouped_mm(*tensors, offs)
    offs.copy_(offsets(31, 40))
    graph.replay()
    assert_matches(result, oracle.grouped_mm(*tensors, offs))


@pytest.mark.cuda
@pytest.mark.parametrize("cut", ["m", "n", "k", None])
def test_stock_cuda_reads_the_same_layouts(cut):
    size = [320 if cut == name else 64 for name in "mnk"]
    call = grouped_call(1, cut, (48, 208, 64), size, ROWS)
    assert_matches(torch._scaled_grouped_mm(*call, out_dtype=BF16), oracle.grouped_mm(*call))
    fp8.disable("cuda")
    stock = torch._scaled_grouped_mm(*call, out_dtype=BF16)
    assert_matches(stock, oracle.grouped_mm(*call, use_fast_accum=True))


def test_no_tokens_and_no_wait_for_the_offsets(monkeypatch):
    call = grouped_call(1, "m", (0, 0), (0, 24, 64), ROWS)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    assert torch._scaled_grouped_mm(*call).shape == (0, 24)
