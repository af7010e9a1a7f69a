"""`quantize` and `dequantize` with block scales, bit for bit."""

import numpy as np
import pytest
import torch
from torch.nn.functional import ScalingType

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits, opcheck
from tests.compiling import compiled
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, PAIRINGS, randn, scale
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, rounded, values

RECIPES = "1x128", "128x128", "1x32"
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def plain_grid(scales, recipe, k):
    grid = values(scales)
    return grid.reshape(*grid.shape[:-2], -1)[..., : -(-k // 32)] if recipe == "1x32" else grid


def assert_quantized(data, scales, x, recipe):
    right, grid = oracle.quantize(x, recipe, data.dtype)
    np.testing.assert_array_equal(values(data), right, strict=True)
    np.testing.assert_array_equal(plain_grid(scales, recipe, x.shape[-1]), grid, strict=True)
    return right * oracle.per_element(grid, recipe, x.shape)


@each_recipe
@pytest.mark.parametrize(
    ("shape", "wide", "narrow"),
    [
        ((130, 270), BF16, E4M3),
        ((2, 140, 70), FP32, E5M2),
        ((3, 1100), FP16, E4M3),
        ((1, 1), FP32, E4M3),
    ],
)
def test_there_and_back(recipe, shape, wide, narrow):
    x = (randn(*shape) * scale(*shape[:-1], 1) ** 4).to(wide)
    x[..., 32:64] = 0
    with launches() as kernels:
        data, scales = fp8.quantize(x, recipe, narrow)
        back = fp8.dequantize(data, scales, wide)
    product = assert_quantized(data, scales, x, recipe)
    right = rounded(rounded(product, FP32), wide)
    np.testing.assert_array_equal(values(back), right)
    assert len(kernels) == 2 and data.is_contiguous() and scales.is_contiguous()


@pytest.mark.parametrize("narrow", [E4M3, E5M2])
@pytest.mark.parametrize("wide", [FP32, BF16])
def test_mx_equals_torchao(wide, narrow):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = torch.randn(70, 128) * 2.0 ** torch.linspace(-140, 124, 70, dtype=torch.float64)[:, None]
    x[0, :32], x[30, 0], x[31, 40], x[32, 100] = 0, np.nan, np.inf, -np.inf
    right_scales, right = to_mx(x.to(wide), narrow, 32, ScaleCalculationMode.FLOOR)
    data, scales = fp8.quantize(x.to(wide).to(DEVICE), ScalingType.BlockWise1x32, narrow)
    assert_same_bits(data, right)
    assert_same_bits(scales.view(70, 4), right_scales)


@each_recipe
def test_nan_stays_in_its_block(recipe):
    x = torch.randn(130, 256)
    x[129, 255] = np.nan
    back = values(fp8.dequantize(*fp8.quantize(x.to(DEVICE), recipe), FP32))
    assert np.isnan(back[129, -32:]).all() and np.isfinite(back[:128, :128]).all()


@each_recipe
@pytest.mark.parametrize("shape", [(0, 40), (3, 0), (2, 0, 5)])
def test_empty(recipe, shape):
    data, scales = fp8.quantize(randn(*shape), recipe)
    assert scales.numel() == 0 and fp8.dequantize(data, scales, BF16).shape == shape


@pytest.mark.parametrize("recipes", [*PAIRINGS, ("1x32", "1x32")], ids=" by ".join)
def test_results_are_ready_for_a_gemm(recipes):
    (a, scale_a), (w, scale_w) = map(fp8.quantize, (randn(24, 200), randn(140, 200)), recipes)
    b, scale_b = w.t(), scale_w.transpose(0, 1)
    scale_a.per_element, scale_b.per_element = (
        oracle.per_element(plain_grid(scales, recipe, 200), recipe, data.shape)
        for data, scales, recipe in zip((a, w), (scale_a, scale_w), recipes, strict=True)
    )
    call = a, b, scale_a, scale_b, None, None, FP32
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert_same_bits(fp8.dequantize(b, scale_b, BF16), fp8.dequantize(w, scale_w, BF16).t())


@each_recipe
def test_with_transpose_opcheck_and_compile(recipe):
    def both(x):
        return *fp8.quantize_with_transpose(x, recipe), fp8.dequantize(
            *fp8.quantize(x, recipe), BF16
        )

    x = randn(130, 40)
    data, scales, data_t, scales_t, back = compiled(both)(x)
    assert_quantized(data, scales, x, recipe)
    assert_quantized(data_t, scales_t, x.t(), recipe)
    assert_same_bits(back, both(x)[-1])
    opcheck(torch.ops.fp8_ascend.quantize.default, x, recipe, E4M3)


@pytest.mark.parametrize("narrow", [E4M3, E5M2])
def test_a_cast_with_a_given_scale_saturates(narrow):
    x, given = randn(5, 70, dtype=BF16), scale() * 2 / torch.finfo(narrow).max
    right = rounded(rounded(values(x) / values(given), FP32), narrow)
    np.testing.assert_array_equal(values(torch.ops.fp8_ascend.cast(x, given, narrow)), right)
    opcheck(torch.ops.fp8_ascend.cast.default, x, given, narrow)
