"""FP8 `tl.dot_scaled` gives wrong numbers and no error. Exits with 1 if it does."""

import sys

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl


@triton.jit
def dot_scaled(
    a: tl.tensor, b: tl.tensor, scales: tl.tensor, out: tl.tensor, K: tl.constexpr
) -> None:
    i, k = tl.arange(0, 16), tl.arange(0, K)
    x, y = tl.load(a + i[:, None] * K + k[None, :]), tl.load(b + k[:, None] * 16 + i[None, :])
    codes = tl.load(scales + i[:, None] * (K // 32) + tl.arange(0, K // 32)[None, :])
    tl.store(out + i[:, None] * 16 + i[None, :], tl.dot_scaled(x, codes, "e4m3", y, codes, "e4m3"))


def is_right(k: int) -> bool:
    a, b = (torch.ones(shape).to(torch.float8_e4m3fn).to("npu") for shape in ((16, k), (k, 16)))
    twos = torch.full((16, k // 32), 128, dtype=torch.uint8).to("npu")  # a code c means 2^(c - 127)
    out = torch.empty(16, 16).to("npu")
    dot_scaled[(1,)](a, b, twos, out, k)
    values = out.cpu().unique().tolist()
    print(f"K = {k}: {values}")
    return values == [4.0 * k]


# If only K = 32 is wrong, the cause is the loader, which copies a row's scales in pairs.
if not all([is_right(k) for k in (32, 64, 128)]):
    sys.exit("DEFECT: every product should be [4 K]")
