"""The interpreter is the instrument of the other tests, so it is checked over every FP8 code."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.devices import DEVICE
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, PAIRS
from torch_fp8_ascend.testing.formats import FORMATS, code_table, rounded, values


@triton.jit
def cast_kernel(source, target, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(target + i, tl.load(source + i).to(target.dtype.element_ty))


@triton.jit
def outer_product_kernel(a, b, out):
    # Only column 0 is loaded, so each sum holds one product.
    i, k = tl.arange(0, 128), tl.arange(0, 32)
    x = tl.load(a + i[:, None] + k[None, :], k[None, :] == 0, 0.0)
    y = tl.load(b + i[:, None] + k[None, :], k[None, :] == 0, 0.0)
    tl.store(out + i[:, None] * 128 + i[None, :], tl.dot(x, tl.trans(y)))


@triton.jit
def arithmetic_kernel(x, y, out):
    i = tl.arange(0, 256)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, a + b)
    tl.store(out + 256 + i, a * b)


def all_codes(dtype):
    return torch.arange(256, dtype=torch.uint8).to(DEVICE).view(dtype)


def cast(source, dtype):
    target = torch.empty(len(source), dtype=dtype, device=DEVICE)
    cast_kernel[(1,)](source, target, len(source))
    return values(target)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_reference_table_agrees_with_torch(dtype):
    np.testing.assert_array_equal(code_table(dtype), all_codes(dtype).cpu().double().numpy())


# On CUDA, Triton's cast of e5m2 to bf16 loses infinities. Only Ascend's kernels use that cast.
@pytest.mark.parametrize("wide", [FP32, FP16, BF16][: 2 if DEVICE == "cuda" else 3])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_widens_exactly(dtype, wide):
    np.testing.assert_array_equal(cast(all_codes(dtype), wide), code_table(dtype))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16])
def test_narrowing_at_and_beside_every_tie(dtype):
    if dtype == BF16:
        exact = values(torch.arange(0x3F00, 0x4100, dtype=torch.int16).view(BF16))
    else:
        exact = np.unique(code_table(dtype)[abs(code_table(dtype)) <= FORMATS[dtype][2]])
    ties = ((exact[1:] + exact[:-1]) / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(way)) for way in (np.inf, -np.inf)]
    given = np.resize(np.concatenate([exact, ties, *beside, [np.nan]]), 2048).astype(np.float32)
    got = cast(torch.from_numpy(given).to(DEVICE), dtype)
    np.testing.assert_array_equal(got, rounded(given.astype(np.float64), dtype))


@pytest.mark.parametrize(
    "dtypes", [pair for pair in PAIRS if DEVICE != "npu" or len(set(pair)) == 1]
)
def test_dot_over_every_pair_of_codes(dtypes):
    for a in all_codes(dtypes[0]).split(128):
        for b in all_codes(dtypes[1]).split(128):
            out = torch.empty(128, 128, device=DEVICE)
            outer_product_kernel[(1,)](a, b, out)
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(values(out), np.outer(values(a), values(b)))


@pytest.mark.host
def test_a_dot_rounds_once_so_that_no_order_of_summing_shows():
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    x = np.tile(np.float32([2**12, *[1] * 30, -(2**12)]), (16, 1))
    operands = (TensorHandle(y, tl.float32) for y in (x, abs(x).T, np.zeros((16, 16), np.float32)))
    assert (interpreter_builder.create_dot(*operands, None, None).data == 30).all()


def test_bf16_arithmetic():
    x, y = (torch.randn(256).bfloat16().to(DEVICE) for _ in range(2))
    out = torch.empty(2, 256, dtype=BF16, device=DEVICE)
    arithmetic_kernel[(1,)](x, y, out)
    exact = np.stack([values(x) + values(y), values(x) * values(y)])
    np.testing.assert_array_equal(values(out), rounded(exact, BF16))
