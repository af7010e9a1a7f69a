"""Brings tensors into the layouts that the kernels read and write."""

import contextlib
from collections.abc import Sequence

import torch

from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.operands import as_stored
from torch_fp8_ascend.ops.library import LIBRARY
from torch_fp8_ascend.ops.npu_format import plain_format
from torch_fp8_ascend.scaling.formats import FP4
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.sizes import contiguous_dim

_ALREADY_THERE = contextlib.nullcontext()


def rows_by_k(operand: torch.Tensor, k_dim: int) -> tuple[torch.Tensor, bool]:
    """The operand as (..., rows, K) with one of those two contiguous, and whether it is K."""
    operand = plain_format(operand)
    if operand.dtype == FP4:
        operand = operand.view(torch.uint8)
    if k_dim == 0:
        operand = operand.mT
    inner = contiguous_dim(operand.shape[-2:], operand.stride()[-2:], preferred=1)
    if inner is None:
        return copyable(operand).contiguous().view(operand.dtype), True
    return operand, inner == 1


def block_scales(scale: torch.Tensor, grid: Grid, stacked: bool) -> torch.Tensor:
    """Rows first, and as bytes unless fp32. Only pairs whose two bytes lie apart are copied."""
    scale = copyable(plain_format(scale))
    if grid.layout == "swizzled":
        return scale
    pairs = grid.layout == "pairs"
    if scale.dim() < stacked + 2 + pairs:
        scale = scale[None]
    if grid.transposed:
        scale = scale.transpose(int(stacked), stacked + 1)
    return scale.contiguous() if pairs and scale.stride(-1) != 1 else scale


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of any rank as a matrix of contiguous rows, which run along its last dimension."""
    shape = tensor.shape[:-1].numel(), tensor.shape[-1:].numel()
    matrix = copyable(plain_format(tensor)).reshape(shape)
    if contiguous_dim(shape, matrix.stride(), preferred=1) != 1:
        matrix = matrix.contiguous()
    return matrix.view(tensor.dtype)


def vector(tensor: torch.Tensor) -> torch.Tensor:
    return plain_format(tensor).contiguous()


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 as bytes, since not every NPU can copy an FP8 dtype."""
    return as_stored(tensor, as_bytes=True)


def moved(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A dense tensor on another device, with the same strides."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    there = copyable(tensor).permute(order).contiguous().to(device).view(tensor.dtype)
    return there.permute([order.index(dim) for dim in range(tensor.dim())])


def copy_into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        out.resize_(result.shape)
    copyable(out).copy_(copyable(result))
    return out


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever one its arguments are on."""
    if tensor.is_cpu or tensor.get_device() == torch.accelerator.current_device_index():
        return _ALREADY_THERE
    return torch.get_device_module(tensor.device.type).device(tensor.device.index)


def run_on_device_of(tensor: torch.Tensor, launches: Sequence[Launch]) -> None:
    with on_device_of(tensor):
        for launch in launches:
            launch.run()


# As an op, for compiled graphs: Inductor hands a template the buffer behind a view, in that
# buffer's own type, and a kernel may be unable to name the type.
LIBRARY.define("reinterpret(Tensor(a) tensor, ScalarType dtype) -> Tensor(a)")
LIBRARY.impl("reinterpret", lambda x, to: plain_format(x).view(to), "CompositeExplicitAutograd")
