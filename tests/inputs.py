"""Makes the tensors of a test. Scales are never 1, so a lost one shows."""

import torch

from tests.devices import DEVICE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OUTPUTS = (FP32, FP16, BF16, E4M3, E5M2)
PAIRS = ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2))
TENSORWISE, ROWWISE, BLOCK_1X32, BLOCK_1X128, BLOCK_128X128 = 0, 1, 3, 4, 5


def to_device(tensor):
    """FP8 goes as bytes, since a 910B cannot copy it."""
    return (
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).to(DEVICE).view(tensor.dtype)
    )


def randn(*shape, dtype=FP32):
    return to_device(torch.randn(shape).to(dtype))


def full(shape, value, dtype=FP32):
    return to_device(torch.full(shape, float(value)).to(dtype))


def scale(*shape):
    return (torch.rand(shape) * 0.5 + 0.125).to(DEVICE)


# Each makes a (rows, K) matrix. The bytes that a view leaves out are NaN.
def padded(rows, k, dtype, left, right):
    whole = torch.full((rows, left + k + right), float("nan"))
    whole[:, left : left + k] = torch.randn(rows, k)
    return to_device(whole.to(dtype))[:, left : left + k]


LAYOUTS = {
    "k_contiguous": lambda rows, k, dtype: randn(rows, k, dtype=dtype),
    "row_contiguous": lambda rows, k, dtype: padded(k, rows, dtype, 0, 3).t(),
    "aligned_slice": lambda rows, k, dtype: padded(rows, k, dtype, 16, -k % 16),
    "odd_offset": lambda rows, k, dtype: padded(rows, k, dtype, 3, 2),
    "strided": lambda rows, k, dtype: randn(2 * rows, 3 * k, dtype=dtype)[::2, 1::3],
    "expanded": lambda rows, k, dtype: randn(1, k, dtype=dtype).expand(rows, k),
}


def gemm_inputs(m, n, k, dtypes=(E4M3, E4M3), layouts=("k_contiguous", "k_contiguous")):
    """a, b and rowwise scales, as `torch._scaled_mm` takes them."""
    a, w = LAYOUTS[layouts[0]](m, k, dtypes[0]), LAYOUTS[layouts[1]](n, k, dtypes[1])
    return a, w.t(), scale(m, 1), scale(1, n)


def as_v2(a, b, scale_a, scale_b, bias=None, out_dtype=None, *rest):
    """The arguments of `torch._scaled_mm_v2` for the same call."""
    labels = [[TENSORWISE if s.numel() == 1 else ROWWISE] for s in (scale_a, scale_b)]
    return a, b, [scale_a], labels[0], [], [scale_b], labels[1], [], bias, out_dtype, *rest
