"""Narrow formats by table, in torch ops that never cast or copy an FP8 dtype."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from torch_fp8_ascend.scaling.formats import E8M0, FP4, FP8_MAX
from torch_fp8_ascend.scaling.sizes import cdiv

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The fp32 values of a tensor of `dtype`, or of its bytes. FP4 unpacks the last dimension."""
    if dtype.itemsize > 1:
        return codes.float()
    values = _values(dtype, codes.device)[codes.view(torch.uint8).long()]
    return values.flatten(-2) if dtype == FP4 else values


def encode(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds to nearest even. FP8 saturates."""
    if dtype not in FP8_MAX:
        return x.to(dtype)
    between, size = _ties(dtype, x.device).to(x.dtype), x.abs().contiguous()
    below, above = (torch.searchsorted(between, size, right=right) for right in (False, True))
    code = torch.where(x.isnan(), 0x7F, torch.where(below % 2 == 0, below, above))
    return (code + 0x80 * x.signbit()).to(torch.uint8).view(dtype)


def factors(scales: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """Scales as fp32. An e8m0 one comes in two halves, since products of whole ones overflow."""
    if dtype != E8M0:
        return [decode(scales, dtype)]
    codes = scales.view(torch.uint8).int()
    upper = torch.where(codes == 255, 255, codes // 2 + 64)
    return [decode(half.to(torch.uint8), E8M0) for half in (upper, codes - codes // 2 + 63)]


def plain_grid(scales: torch.Tensor, layout: str, rows: int, blocks: int) -> torch.Tensor:
    """One matrix's block scales as (rows, blocks), without their padding."""
    if layout == "swizzled":
        down, across = cdiv(rows, 128), cdiv(blocks, 4)
        size = down * across * 512
        flat = scales.flatten()[:size]
        # All ones is NaN, for the scales of a group that its offsets put past the end.
        tiles = F.pad(flat, (0, size - len(flat)), value=255).view(down, across, 32, 4, 4)
        scales = tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)
    return scales.flatten(1)[:rows, :blocks]


@functools.cache
def _values(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    host: dict[str, Any] = {"device": "cpu"}
    codes = torch.arange(256, **host)
    if dtype == FP4:
        halves = torch.tensor([*_FP4_SIZES, *(-x for x in _FP4_SIZES)], dtype=torch.float32, **host)
        return torch.stack([halves[codes % 16], halves[codes // 16]], -1).to(device)
    return codes.to(torch.uint8).view(dtype).float().to(device)


@functools.cache
def _ties(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The midpoints between the values of an FP8 format, from 0 up."""
    sizes = _values(dtype, torch.device("cpu"))[:128]
    sizes = sizes[sizes <= FP8_MAX[dtype]]
    return ((sizes[1:] + sizes[:-1]) / 2).to(device)
