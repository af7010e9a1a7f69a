"""What the installed software does with FP8 by itself. A probe raises if a result is wrong."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.cli.probe_data import MX_ONE, SIDE, expect, matrices, vector
from torch_fp8_ascend.ops.layouts import moved
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES

_BLOCK = 512


@triton.jit
def _map_kernel(
    x: tl.tensor, out: tl.tensor, count: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i = tl.arange(0, BLOCK)
    values = tl.load(x + i, i < count, 0.0)
    if STEP == "amax":
        tl.store(out, tl.max(tl.abs(values.to(tl.float32))))
    elif STEP == "halve":
        tl.store(out + i, (values.to(tl.float32) * 0.5).to(out.dtype.element_ty), i < count)
    else:
        tl.store(out + i, values.to(out.dtype.element_ty), i < count)


@triton.jit
def _dot_kernel(
    a: tl.tensor, b: tl.tensor, scales: tl.tensor, out: tl.tensor,
    SIDE: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    i, k = tl.arange(0, SIDE), tl.arange(0, K)
    x, y = tl.load(a + i[:, None] * K + k[None, :]), tl.load(b + k[:, None] * SIDE + i[None, :])
    if FORMAT is None:
        product = tl.dot(x, y)
    else:
        codes = tl.load(scales + i[:, None] * (K // 32) + tl.arange(0, K // 32)[None, :])
        product = tl.dot_scaled(x, codes, FORMAT, y, codes, FORMAT)
    tl.store(out + i[:, None] * SIDE + i[None, :], product)


def _map(x: torch.Tensor, step: str, dtype: torch.dtype) -> torch.Tensor:
    out = x.new_empty(1 if step == "amax" else len(x), dtype=dtype)
    _map_kernel[(1,)](x, out, len(x), step, _BLOCK)
    return out


def environment(device: torch.device) -> None:
    x = vector(torch.float32)
    expect(_map(x.to(device), "halve", torch.float32), x / 2)


def tensor(device: torch.device, dtype: torch.dtype) -> None:
    expect(vector(torch.float32).to(device).to(dtype), vector(dtype))


def copy(device: torch.device, dtype: torch.dtype) -> None:
    expect(_map(moved(vector(dtype), device), "copy", dtype), vector(dtype))


def cast_round_trip(device: torch.device, dtype: torch.dtype) -> None:
    x = vector(torch.float32) * 1.1
    expect(_map(_map(x.to(device), "cast", dtype), "cast", torch.float32), x.to(dtype))


def pointwise(device: torch.device, dtype: torch.dtype) -> None:
    expect(_map(moved(vector(dtype), device), "halve", dtype), vector(dtype).float() / 2)


def amax(device: torch.device, dtype: torch.dtype) -> None:
    x = vector(dtype)
    expect(_map(moved(x, device), "amax", torch.float32), x.float().abs().max())


def dot(device: torch.device, *dtypes: torch.dtype, scaled: bool = False) -> None:
    k = SIDE if device.type == "npu" and not scaled else 32  # Hopper's least
    a, b = matrices(k, *dtypes)
    scales = torch.full((SIDE, 1), MX_ONE, dtype=torch.uint8, device=device)
    out = torch.empty(SIDE, SIDE, device=device)
    name = FORMAT_NAMES[a.dtype] if scaled else None
    _dot_kernel[(1,)](moved(a, device), moved(b.contiguous(), device), scales, out, SIDE, k, name)
    expect(out, a.double() @ b.double())


def dot_scaled(device: torch.device, dtype: torch.dtype) -> None:
    dot(device, dtype, dtype, scaled=True)
