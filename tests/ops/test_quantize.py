"""`quantize`, `quantize_with_transpose` and `dequantize`, bit for bit."""

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.functional import ScalingType

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits, opcheck
from tests.compiling import compiled
from tests.devices import DEVICE, launches, refusal
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, full, randn, scale
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, rounded, values

each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])

INPUTS = {
    "matrix": lambda dtype: randn(37, 200, dtype=dtype),
    "scalar": lambda dtype: randn(dtype=dtype),
    "vector": lambda dtype: randn(50, dtype=dtype),
    "column": lambda dtype: randn(9, 1, dtype=dtype),
    "4-D, permuted": lambda dtype: randn(2, 3, 5, 40, dtype=dtype).permute(2, 0, 3, 1),
    "slice": lambda dtype: randn(9, 100, dtype=dtype)[1:, 3:70],
    "expanded": lambda dtype: randn(1, 40, dtype=dtype).expand(5, 40),
    "rows longer than a block": lambda dtype: randn(3, 20001, dtype=dtype),
    "more blocks than programs": lambda dtype: randn(150, 4096, dtype=dtype),
    "no rows": lambda dtype: randn(0, 40, dtype=dtype),
    "empty rows": lambda dtype: randn(3, 0, dtype=dtype),
}


def assert_quantized(data, scales, x, recipe, dtype):
    assert (data.dtype, scales.dtype) == (dtype, FP32) and data.is_contiguous()
    for got, right in zip((data, scales), oracle.quantize(x, recipe, dtype), strict=True):
        np.testing.assert_array_equal(values(got), right, strict=True)


@each_recipe
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(("wide", "narrow"), [(FP32, E4M3), (BF16, E4M3), (FP16, E5M2)])
def test_there_and_back(name, recipe, wide, narrow):
    x = INPUTS[name](wide)
    with launches() as kernels:
        data, scales = fp8.quantize(x, recipe, narrow)
        back = fp8.dequantize(data, scales, wide)
    assert_quantized(data, scales, x, recipe, narrow)
    product = values(data) * values(scales).reshape(scales.shape if scales.numel() != 1 else ())
    np.testing.assert_array_equal(values(back), rounded(rounded(product, FP32), wide))
    assert len(kernels) == ((2 if recipe == "rowwise" else 3) if x.numel() else 0)


@each_recipe
def test_equals_plain_pytorch(recipe):
    x = torch.randn(40, 300) * torch.logspace(-20, 20, 40)[:, None]
    amax = x.abs().amax(-1, keepdim=True) if recipe == "rowwise" else x.abs().amax().view(1, 1)
    right = (amax / 448).clamp(min=2**-126)
    data, scales = fp8.quantize(x.to(DEVICE), recipe)
    assert_same_bits(scales, right)
    assert_same_bits(data, (x / right).clamp(-448, 448).to(E4M3))


@pytest.mark.parametrize("k", [64, 20001])
def test_zeros_get_a_finite_scale_and_nan_stays_visible(k):
    x = torch.randn(4, k)
    x[0], x[1, -1], x[2, 0] = 0, float("nan"), float("inf")
    data, scales = map(values, fp8.quantize(x.to(DEVICE), "rowwise"))
    assert 0 < scales[0] < 1e-30 and (data[0] == 0).all()
    assert np.isnan(scales[1]) and np.isnan(data[1, -1]) and np.isnan(data[2, 0])
    assert np.isfinite(data[3]).all()
    assert np.isnan(values(fp8.quantize(x.to(DEVICE), "tensorwise")[1]))


@each_recipe
@pytest.mark.parametrize("shape", [(130, 70), (20, 48), (48, 20), (1, 40), (4200, 3), (0, 5)])
def test_with_transpose(recipe, shape):
    x = randn(*shape, dtype=BF16)
    with launches() as kernels:
        data, scales, data_t, scales_t = fp8.quantize_with_transpose(x, recipe, E5M2)
    assert_quantized(data, scales, x, recipe, E5M2)
    assert_quantized(data_t, scales_t, x.t(), recipe, E5M2)
    assert kernels.count("cast_both_kernel") == (x.numel() > 0)


@pytest.mark.parametrize("recipe", [ScalingType.TensorWise, ScalingType.RowWise])
def test_results_are_ready_for_a_gemm(recipe):
    (a, scale_a), (w, scale_w) = (fp8.quantize(randn(rows, 64), recipe) for rows in (24, 48))
    call = a, w.t(), scale_a, scale_w.t(), None, None, FP32
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert_same_bits(fp8.dequantize(w.t(), scale_w.t(), BF16), fp8.dequantize(w, scale_w, BF16).t())


@each_recipe
def test_opcheck_and_compile(recipe):
    def round_trip(x):
        return fp8.dequantize(*fp8.quantize(x, recipe), BF16), *fp8.quantize_with_transpose(
            x, recipe
        )

    x, ops = randn(20, 48), torch.ops.fp8_ascend
    x.requires_grad_(DEVICE != "npu")  # opcheck's autograd check refuses that device
    opcheck(ops.quantize.default, x, recipe, E4M3)
    opcheck(ops.quantize_with_transpose.default, x, recipe, E4M3)
    opcheck(ops.dequantize.default, *fp8.quantize(x, recipe), BF16)
    for got, right in zip(compiled(round_trip, dynamic=True)(x), round_trip(x), strict=True):
        assert_same_bits(got, right)
        assert not got.requires_grad


def test_offsets_past_2_to_the_31():
    x = torch.empty(2**31 + 2**29, dtype=BF16, device=DEVICE).as_strided(
        (32, 64), (2**26 + 2**23, 1)
    )
    x.copy_(randn(32, 64))
    assert_quantized(*fp8.quantize(x, "rowwise"), x, "rowwise", E4M3)
    assert_quantized(*fp8.quantize_with_transpose(x, "tensorwise")[:2], x, "tensorwise", E4M3)


def test_messages():
    x, data = randn(4, 32), full((4, 32), 1, E4M3)
    assert_expected_inline(
        refusal(fp8.quantize, x, "per_row"),
        """recipe must be 'tensorwise', 'rowwise', '1x128', '128x128' or '1x32', but got 'per_row'""",
    )
    assert_expected_inline(
        refusal(fp8.quantize, x, 1), """recipe must be a name or a ScalingType, but got 1"""
    )
    assert_expected_inline(
        refusal(fp8.quantize, data, "rowwise"),
        """x must be torch.float32, torch.float16 or torch.bfloat16, but got torch.float8_e4m3fn""",
    )
    assert_expected_inline(
        refusal(fp8.quantize, x, "rowwise", torch.int8),
        """dtype must be torch.float8_e4m3fn or torch.float8_e5m2, but got torch.int8""",
    )
    assert_expected_inline(
        refusal(fp8.quantize_with_transpose, x[0], "rowwise"),
        """x must be a matrix, but got shape (32,)""",
    )
    assert_expected_inline(
        refusal(fp8.dequantize, data, scale(32), BF16),
        """scale must be one float32 (tensorwise), torch.float32 (4, 1) (rowwise), torch.float32 (4, 1) (1x128), torch.float32 (1, 1) (128x128) or torch.float8_e8m0fnu (4, 1, 2) (1x32), but got torch.float32 (32,)""",
    )
    assert_expected_inline(
        refusal(fp8.dequantize, x, scale(), BF16),
        """data must be torch.float8_e4m3fn or torch.float8_e5m2, but got torch.float32""",
    )
