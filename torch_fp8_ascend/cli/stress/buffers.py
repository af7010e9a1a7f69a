"""Tensors with chosen strides and offsets, among guard bytes that show a stray read or write."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch

from torch_fp8_ascend.cli.probe_data import WrongResult
from torch_fp8_ascend.ops.layouts import copyable

GUARD = 0xFF  # NaN in every format but FP4, so a result that has read it is wrong
_GUARD_ELEMENTS = 512
_INDUCTOR_MODULES = "torch._inductor.runtime.compile_tasks."


class Style(NamedTuple):
    """How a tensor lies in memory.

    Triton compiles anew for each stride and address that does or does not divide by 16, so a style
    fixes that much, and leaves the rest to chance.
    """

    contiguous: Literal["rows", "columns", "neither"] = "rows"
    gaps: Literal["none", "aligned", "odd"] = "none"


DENSE = Style()


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    return copyable(tensor).as_strided((size,), (1,), 0)


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _blank(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0
) -> torch.Tensor:
    size = 2 * _GUARD_ELEMENTS + offset + _extent(shape, strides)
    storage = torch.full((size * dtype.itemsize,), GUARD, dtype=torch.uint8).view(dtype)
    return storage.as_strided(shape, strides, _GUARD_ELEMENTS + offset)


def placed(tensor: torch.Tensor, style: Style, rng: random.Random, rows: int = 0) -> torch.Tensor:
    """A copy on the host. Dimension `rows` and the next are its matrix."""
    order = list(range(tensor.dim()))
    if style.contiguous == "columns":
        order[rows : rows + 2] = reversed(order[rows : rows + 2])
    strides, stride = [0] * tensor.dim(), 2 if style.contiguous == "neither" else 1
    for dim in reversed(order):
        if style.gaps != "none" and dim == order[rows] and tensor.dim() > rows + 1:
            stride += -stride % 16 + _gap(style, rng)
        strides[dim], stride = stride, stride * tensor.shape[dim]
    view = _blank(tensor.shape, strides, tensor.dtype, _gap(style, rng))
    copyable(view).copy_(copyable(tensor))
    return view


def _gap(style: Style, rng: random.Random) -> int:
    if style.gaps == "none":
        return 0
    return 16 * rng.randrange(4) if style.gaps == "aligned" else rng.randrange(1, 64, 2)


def copied(view: torch.Tensor, device: torch.device, guards: bool = True) -> torch.Tensor:
    """With no guards, a memory checker sees any access past the last element."""
    storage, offset = storage_of(view), int(view.storage_offset())
    if not guards:
        storage = storage[offset - offset % 16 : offset + _extent(view.shape, view.stride())]
        offset %= 16
    there = storage.to(device, copy=True)
    return there.as_strided(view.shape, view.stride(), offset).view(view.dtype)


def check_guards(output: torch.Tensor) -> None:
    host = copied(output, torch.device("cpu"))
    copyable(host).copy_(copyable(_blank((), (), output.dtype)))
    if stray := int((storage_of(host).view(torch.uint8) != GUARD).sum()):
        raise WrongResult(f"{stray} bytes were written around a buffer of {tuple(output.shape)}")


@contextlib.contextmanager
def guarded_allocations(device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Puts guards around what our ops, and graphs that have been compiled, allocate meanwhile."""
    made: list[torch.Tensor] = []
    stock = torch.Tensor.new_empty

    def empty_strided(shape: Any, strides: Any, dtype: torch.dtype, **_: Any) -> torch.Tensor:
        made.append(copied(_blank(shape, strides, dtype), device))
        return made[-1]

    def new_empty(like: torch.Tensor, *size: Any, **options: Any) -> torch.Tensor:
        if "device" in options:  # Triton's interpreter, making its own copies
            return stock(like, *size, **options)
        meta = stock(like, *size, **options, device="meta")
        return empty_strided(meta.shape, meta.stride(), meta.dtype)

    graphs = [x for name, x in sys.modules.copy().items() if name.startswith(_INDUCTOR_MODULES)]
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(torch.Tensor, "new_empty", new_empty))
        for graph in graphs:
            for name in {"empty_strided", f"empty_strided_{device.type}"} & vars(graph).keys():
                patches.enter_context(mock.patch.object(graph, name, empty_strided))
        yield made
    for buffer in made:
        check_guards(buffer)
