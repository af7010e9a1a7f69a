"""Kinds of fault that users of FP8 back ends have reported, eager and compiled."""

import numpy as np
import pytest
import torch

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, launches
from tests.inputs import (
    BF16,
    E4M3,
    E5M2,
    FP32,
    OUTPUTS,
    PAIRS,
    as_v2,
    full,
    randn,
    scale,
)
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

BLOCK_1X32, BLOCK_1X128, BLOCK_128X128 = 3, 4, 5


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    def run(op, *args):
        with launches() as kernels:
            result = (compiled(lambda *args: op(*args)) if request.param == "compiled" else op)(
                *args
            )
        assert any("scaled_mm" in name for name in kernels)
        return result

    return run


def ones(rows, columns):
    return full((rows, columns), 1, E4M3)


def unit():
    return full((1,), 1)


@pytest.mark.parametrize(("out_dtype", "rescale", "right"), [(E4M3, 0.5, 16), (BF16, 40, 32)])
def test_scale_result_applies_to_fp8_outputs_only(run, out_dtype, rescale, right):
    tensors = ones(16, 32), ones(16, 32).t(), unit(), unit(), None, full((1,), rescale)
    assert (values(run(torch._scaled_mm, *tensors, out_dtype)) == right).all()


def test_scales_are_not_lost(run):
    tensors = ones(16, 32), ones(16, 32).t(), full((1,), 2), full((1,), 3)
    assert (values(run(torch._scaled_mm, *tensors, None, None, BF16)) == 192).all()


def test_row_major_b(run):
    tensors = ones(16, 32), ones(32, 24), unit(), unit()
    assert (values(run(torch._scaled_mm, *tensors, None, None, BF16)) == 32).all()


def test_contraction_dim_on_square_inputs(run):
    a, b, scales = randn(32, 32, dtype=E4M3), randn(32, 32, dtype=E4M3), (scale(1), scale(1))
    result = run(torch._scaled_mm_v2, *as_v2(a, b, *scales, None, FP32, (1, 1)))
    assert_matches(result, oracle.scaled_mm(a, b.t(), *scales, out_dtype=FP32))


@pytest.mark.parametrize(
    ("out_dtype", "given", "right"),
    [
        (E4M3, [448, 465, 1e4, -1e4, np.inf, np.nan], [448, 448, 448, -448, 448, np.nan]),
        (E5M2, [57344, 61440, 1e9, -np.inf, np.nan], [57344, 57344, 57344, -57344, np.nan]),
        (E4M3, [1.0625001, 1.0625, 1.1875, 127, 2**-10], [1.125, 1, 1.25, 128, 0]),
        (E5M2, [1.125, 1.1250001, 1.375], [1, 1.25, 1.5]),
    ],
)
def test_fp8_outputs_round_once_and_saturate(run, out_dtype, given, right):
    per_row = torch.tensor(given)[:, None].to(DEVICE)
    tensors = ones(len(given), 1), ones(1, 16), per_row, unit()
    result = run(torch._scaled_mm, *tensors, None, None, out_dtype)
    np.testing.assert_array_equal(values(result), np.tile(np.array(right)[:, None], 16))


@pytest.mark.parametrize("dtypes", PAIRS)
def test_every_code_multiplies_exactly(dtypes):
    codes = torch.arange(256, dtype=torch.uint8).to(DEVICE)
    a, b = codes.view(dtypes[0])[:, None], codes.view(dtypes[1])[None, :]
    result = torch._scaled_mm(a, b, full((), 0.5), full((), 4), out_dtype=FP32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(values(result), values(a) * values(b) * 2)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("out_dtype", OUTPUTS)
@pytest.mark.parametrize("k", [4096, 65536])
def test_long_sums_of_positive_terms(k, out_dtype, fast):
    """Terms of one sign are the hard case: a narrow accumulator drops them once it has grown."""
    a, w = ((torch.rand(16, k) + 0.5).to(E4M3).to(DEVICE) for _ in range(2))
    call = a, w.t(), scale(16, 1) / k, scale(1, 16) * 100, None, None, out_dtype, fast
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))


DEEPSEEK_B = [[1.0, 2.0], [3.0, 4.0]]
HALVES = np.repeat([512, 768], 128)


@pytest.mark.parametrize("transposed", [False, True])
def test_block_scales_in_either_order(run, transposed):
    """Decode tiles are narrower than a block on each chip."""
    scales = [full((16, 2), 1), torch.tensor(DEEPSEEK_B).to(DEVICE)]
    scales = [s.t().contiguous().t() if transposed else s for s in scales]
    result = run(torch._scaled_mm, ones(16, 256), ones(256, 256).t(), *scales, None, None, BF16)
    assert (values(result) == HALVES).all()


def test_scale_padding_is_not_data(run):
    padded = torch.tensor(DEEPSEEK_B + [[np.nan] * 2] * 2).to(DEVICE)
    scales = [full((16, 2), 1)], [BLOCK_1X128], [], [padded], [BLOCK_128X128], []
    result = run(torch._scaled_mm_v2, ones(16, 256), ones(256, 256).t(), *scales, None, BF16)
    assert (values(result) == HALVES).all()


def test_swizzled_scales(run):
    side = [full((512,), 127, torch.uint8).view(torch.float8_e8m0fnu)], [BLOCK_1X32], [1]
    result = run(torch._scaled_mm_v2, ones(128, 128), ones(128, 128).t(), *side, *side, None, BF16)
    assert (values(result) == 128).all()


def test_a_row_of_zeros_gives_the_bias(run):
    def linear(x, weight, weight_scale, bias):
        data, x_scale = fp8.quantize(x, "rowwise")
        return torch._scaled_mm(data, weight.t(), x_scale, weight_scale, bias, None, FP32)

    x, bias = randn(4, 64) * full((4, 1), 1).tril(-2), randn(32)
    result = run(linear, x, randn(32, 64, dtype=E4M3), scale(1, 32), bias)
    assert (values(result[:2]) == values(bias)).all() and (values(result[2:]) != values(bias)).all()


def test_a_device_that_cannot_copy_fp8(monkeypatch):
    for method in ("copy_", "contiguous", "clone"):
        stock = getattr(torch.Tensor, method)

        def refusing(self, *args, stock=stock, **kwargs):
            assert self.device.type != DEVICE or self.dtype not in (E4M3, E5M2), "refused"
            return stock(self, *args, **kwargs)

        monkeypatch.setattr(torch.Tensor, method, refusing)
    a, b = randn(32, 64, dtype=E4M3)[::2, ::2], randn(64, 48, dtype=E4M3)[::2, ::3]
    call = a, b, scale(), scale()
    out = full((16, 32), 0, E4M3)[:, ::2]
    assert_matches(torch._scaled_mm(*call, out=out), oracle.scaled_mm(*call))
