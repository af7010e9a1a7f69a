"""Decode sizes: the split sum, and FBGEMM's two ops."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits, opcheck
from tests.compiling import compiled, run_compiled
from tests.devices import DEVICE, launches, refusal
from tests.inputs import BF16, E4M3, E5M2, FP32, PAIRS, full, gemm_inputs, randn, scale
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import Expected, assert_matches, values


@pytest.mark.parametrize(
    ("m", "k", "dtypes", "out_dtype"),
    [(1, 8192, PAIRS[0], BF16), (16, 8200, PAIRS[1], FP32), (5, 16400, PAIRS[3], E4M3)],
)
def test_a_split_sum_is_right_and_repeats(m, k, dtypes, out_dtype):
    call = *gemm_inputs(m, 100, k, dtypes), randn(100), scale(1), out_dtype
    with launches() as kernels, fp8.record() as notes:
        result = torch._scaled_mm(*call)
    assert kernels == ["scaled_mm_kernel", "split_k_reduce_kernel"]
    assert_matches(result, oracle.scaled_mm(*call))
    assert_same_bits(torch._scaled_mm(*call), result)
    fused, ran = run_compiled(lambda *call: torch._scaled_mm(*call).float().abs(), *call)
    assert_same_bits(fused, result.float().abs())
    encodes = "bytes" in notes[0].reason and out_dtype.itemsize == 1  # which no template does
    assert ran == (["eager", "eager", "poi"] if encodes else ["template", "template"])


def test_no_part_of_a_split_sum_is_lost():
    """Sums of ones are exact, where the error bound of a long random sum could hide a term."""
    a, w = full((3, 16500), 1, E4M3), full((40, 16500), 1, E4M3)
    result = torch._scaled_mm(a, w.t(), full((), 2), full((), 3), out_dtype=FP32)
    assert (values(result) == 6 * 16500).all()


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 256, 1024), (3, 5, 7), (16, 70, 8208), (150, 130, 272), (0, 8, 16), (2, 8, 0)],
)
def test_gemv_at_any_size(m, n, k, dtype, per_row):
    x, w = randn(m, k, dtype=BF16), randn(n, k, dtype=dtype)
    x_scale, w_scale = (scale(m, 1), scale(n)) if per_row else (scale(), scale(1))
    with launches() as kernels:
        weight_only = fp8.bf16fp8bf16_fast_gemv(x, w, w_scale)
        both = fp8.fp8fp8bf16_fast_gemv(x.to(E4M3), w, x_scale, w_scale)
    assert_matches(weight_only, oracle.scaled_mm(x, w.t(), full((), 1), w_scale, out_dtype=BF16))
    assert_matches(both, oracle.scaled_mm(x.to(E4M3), w.t(), x_scale, w_scale, out_dtype=BF16))
    assert kernels.count("scaled_mm_kernel") == 2 * bool(m * k)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_weight_only_reads_every_code(dtype):
    w = torch.arange(256, dtype=torch.uint8).to(DEVICE).view(dtype)[:, None]
    result = fp8.bf16fp8bf16_fast_gemv(full((1, 1), 2, BF16), w, full((), 0.5))
    assert_matches(result, Expected(values(w).T, 0.0, BF16))


def test_gemv_opcheck_and_compile():
    def both(x, w, x_scale, w_scale):
        weight_only = fp8.bf16fp8bf16_fast_gemv(x, w, w_scale)
        return weight_only, fp8.fp8fp8bf16_fast_gemv(x.to(E4M3), w, x_scale, w_scale)

    call = x, w, x_scale, w_scale = (
        randn(2, 3, 64, dtype=BF16),
        randn(48, 64, dtype=E4M3),
        scale(2, 3, 1),
        scale(48, 1),
    )
    opcheck(torch.ops.fp8_ascend.bf16fp8bf16_fast_gemv.default, x, w, w_scale)
    opcheck(torch.ops.fp8_ascend.fp8fp8bf16_fast_gemv.default, x.to(E4M3), w, x_scale, w_scale)
    for got, right in zip(compiled(both, dynamic=True)(*call), both(*call), strict=True):
        assert_same_bits(got, right)
    expected = oracle.scaled_mm(x.to(E4M3).view(6, 64), w.t(), x_scale, w_scale, out_dtype=BF16)
    assert got.shape == (2, 3, 48)
    assert_matches(got.view(6, 48), expected)


def test_gemv_messages():
    x, w = randn(2, 64, dtype=BF16), randn(48, 64, dtype=E4M3)
    assert_expected_inline(
        refusal(fp8.bf16fp8bf16_fast_gemv, x, w.t(), scale()),
        """x must be (..., K) and w must be (N, K), but got shapes (2, 64) and (64, 48)""",
    )
    assert_expected_inline(
        refusal(fp8.bf16fp8bf16_fast_gemv, x.float(), w, scale()),
        """x must be torch.bfloat16, but got torch.float32""",
    )
    assert_expected_inline(
        refusal(fp8.bf16fp8bf16_fast_gemv, x, w, scale(64)),
        """w_scale must have one element (tensorwise) or shape (48,), (48, 1) or (1, 48) (rowwise), but got shape (64,)""",
    )
