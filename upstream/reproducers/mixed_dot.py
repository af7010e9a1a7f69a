"""`tl.dot` of e4m3 by e5m2 gives wrong numbers and no error. Exits with 1 if it does."""

import sys

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, out: tl.tensor) -> None:
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + square, tl.dot(tl.load(a + square), tl.load(b + square)))


def is_right(dtype_a: torch.dtype, dtype_b: torch.dtype) -> bool:
    a, b = (torch.ones(16, 16).to(dtype).to("npu") for dtype in (dtype_a, dtype_b))
    out = torch.empty(16, 16).to("npu")
    dot[(1,)](a, b, out)
    values = out.cpu().unique().tolist()
    print(f"{dtype_a} x {dtype_b}: {values}")
    return values == [16.0]


# 1.0 is 0x38 in e4m3 and 0x3C in e5m2. Read in the other format, they are 0.5 and 1.5.
# So 24 for e4m3 x e5m2, and 8 for the reverse, show that B was read in A's format.
if not all([is_right(a, b) for a in (E4M3, E5M2) for b in (E4M3, E5M2)]):
    sys.exit("DEFECT: every product should be [16.0]")
