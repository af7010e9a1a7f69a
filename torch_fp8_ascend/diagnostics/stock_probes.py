"""What the installed software does with FP8 by itself. A probe raises if a result is wrong."""

import random
from typing import Any

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.scaling.formats import FORMAT_NAMES
from torch_fp8_ascend.testing import data
from torch_fp8_ascend.testing.buffers import copied
from torch_fp8_ascend.testing.formats import FP32, Expected, assert_matches, values

_BLOCK, _SIDE, _MX_ONE = 512, 16, 127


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


def _drawn(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """By default a ragged vector. Every answer is exact."""
    return data.operand(dtype, shape or (257,), "coarse", random.Random(0))


def _expect(result: torch.Tensor, right: Any) -> None:
    assert_matches(result, Expected(right, 0.0, result.dtype))


def environment(device: torch.device) -> None:
    pointwise(device, FP32)


def tensor(device: torch.device, dtype: torch.dtype) -> None:
    _expect(_drawn(FP32).to(device).to(dtype), values(_drawn(FP32)))


def copy(device: torch.device, dtype: torch.dtype) -> None:
    _expect(_map(copied(_drawn(dtype), device), "copy", dtype), values(_drawn(dtype)))


def cast_round_trip(device: torch.device, dtype: torch.dtype) -> None:
    x = _drawn(FP32) * 1.1
    _expect(_map(_map(x.to(device), "cast", dtype), "cast", FP32), values(x.to(dtype)))


def pointwise(device: torch.device, dtype: torch.dtype) -> None:
    _expect(_map(copied(_drawn(dtype), device), "halve", dtype), values(_drawn(dtype)) / 2)


def amax(device: torch.device, dtype: torch.dtype) -> None:
    x = _drawn(dtype)
    _expect(_map(copied(x, device), "amax", FP32), abs(values(x)).max(keepdims=True))


def dot(device: torch.device, *dtypes: torch.dtype, scaled: bool = False) -> None:
    k = _SIDE if device.type == "npu" and not scaled else 32  # the least that CUDA takes
    a, b = _drawn(dtypes[0], _SIDE, k), _drawn(dtypes[1], k, _SIDE)
    scales = torch.full((_SIDE, 1), _MX_ONE, dtype=torch.uint8, device=device)
    out = torch.empty(_SIDE, _SIDE, device=device)
    name = FORMAT_NAMES[a.dtype] if scaled else None
    _dot_kernel[(1,)](copied(a, device), copied(b, device), scales, out, _SIDE, k, name)
    _expect(out, values(a) @ values(b))


def dot_scaled(device: torch.device, dtype: torch.dtype) -> None:
    dot(device, dtype, dtype, scaled=True)
