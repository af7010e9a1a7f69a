"""Tensors with chosen strides and offsets, among guard bytes that show a stray read or write."""

import random
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from torch_fp8_ascend.testing.formats import WrongResult

GUARD = 0xFF  # NaN in every format but FP4, so a result that has read it is wrong
_GUARD_ELEMENTS = 512


class Style(NamedTuple):
    """How a tensor lies in memory.

    Triton compiles anew for each stride and address that does or does not divide by 16, so a style
    fixes that much, and leaves the rest to chance.
    """

    contiguous: Literal["rows", "columns", "neither"] = "rows"
    gaps: Literal["none", "aligned", "odd"] = "none"
    guards: bool = True


DENSE, BARE = Style(), Style(guards=False)


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """A 910B cannot copy FP8, so that goes as bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    return raw(tensor).as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else last + 1


def blank(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    offset: int = 0,
    guard: int = _GUARD_ELEMENTS,
) -> torch.Tensor:
    size = 2 * guard + offset + _extent(shape, strides)
    storage = torch.full((size * dtype.itemsize,), GUARD, dtype=torch.uint8, device="cpu")
    return storage.view(dtype).as_strided(shape, strides, guard + offset)


def placed(tensor: torch.Tensor, style: Style, rng: random.Random, rows: int = 0) -> torch.Tensor:
    """A copy on the host. Dimension `rows` and the next are its matrix."""
    order = list(range(tensor.dim()))
    if style.contiguous == "columns":
        order[rows : rows + 2] = reversed(order[rows : rows + 2])
    strides, stride = [0] * tensor.dim(), 2 if style.contiguous == "neither" else 1
    for dim in reversed(order):
        if style.gaps != "none" and dim == order[rows] and tensor.dim() > rows + 1:
            stride += -stride % 16 + _gap(style, rng)
        strides[dim], stride = stride, stride * max(tensor.shape[dim], 1)
    view = blank(
        tensor.shape, strides, tensor.dtype, _gap(style, rng), _GUARD_ELEMENTS * style.guards
    )
    raw(view).copy_(raw(tensor))
    return view


def _gap(style: Style, rng: random.Random) -> int:
    if style.gaps == "none":
        return 0
    return 16 * rng.randrange(4) if style.gaps == "aligned" else rng.randrange(1, 64, 2)


def copied(view: torch.Tensor, device: Any, guards: bool = True) -> torch.Tensor:
    """With its strides and attributes. With no guards, a memory checker sees any stray access."""
    storage, offset = storage_of(view), int(view.storage_offset())
    if not guards:
        storage = storage[offset - offset % 16 : offset + _extent(view.shape, view.stride())]
        offset %= 16
    there = storage.to(device, copy=True).as_strided(view.shape, view.stride(), offset)
    there = there.view(view.dtype).detach()
    vars(there).update(vars(view))
    return there


def check_guards(output: torch.Tensor) -> None:
    host = copied(output, "cpu")
    raw(host).copy_(raw(blank((), (), output.dtype)))
    if stray := int((storage_of(host).view(torch.uint8) != GUARD).sum()):
        raise WrongResult(f"{stray} bytes were written around a buffer of {tuple(output.shape)}")
