"""A GEMM's tensors as the kernels take them."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_fp8_ascend.kernels.config import Access, GemmConfig
from torch_fp8_ascend.kernels.launch import overlap_arguments
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES
from torch_fp8_ascend.scaling.sizes import cdiv, round_up


@dataclass
class Tensors:
    """`data` is (rows, K), or a stack of those. A stack's scales have its first dimension too."""

    data: torch.Tensor
    scale: torch.Tensor | None  # the same all along K; contiguous
    blocks: torch.Tensor | None  # changing along K; rows first, and as bytes unless fp32


@dataclass
class Inputs:
    """Everything that a GEMM reads. The last three are contiguous."""

    a: Tensors
    b: Tensors
    bias: torch.Tensor | None
    scale_result: torch.Tensor | None
    offs: torch.Tensor | None


def as_stored(tensor: torch.Tensor, as_bytes: bool) -> torch.Tensor:
    """A kernel that is given bytes in place of FP8 converts them in software."""
    return tensor.view(torch.uint8) if as_bytes and tensor.itemsize == 1 else tensor


def format_switches(gemm: Gemm) -> dict[str, object]:
    """The main loop's switches that follow from the call, where GemmConfig has those chosen."""
    return {
        f"{name}_{side}": value
        for side, operand in (("A", gemm.a), ("B", gemm.b))
        for name, value in (
            ("FORMAT", FORMAT_NAMES.get(operand.dtype)),
            ("RECIPE", operand.recipe.value),
            ("LAYOUT", operand.grid.layout),
        )
    }


def swizzled_strides(k: Any, span: int) -> tuple[Any, int]:
    """The steps between tiles of 128 rows, and between tiles of 4 blocks."""
    return round_up(cdiv(k, span), 4) * 128, 512


def operand_arguments(gemm: Gemm, config: GemmConfig, inputs: Inputs) -> dict[str, Any]:
    tile = config.tile
    arguments = format_switches(gemm) | config.constexprs() | overlap_arguments(config.overlap)
    for side, operand, tensors, access, rows in (
        ("a", gemm.a, inputs.a, config.access_a, tile.m // tile.halves),
        ("b", gemm.b, inputs.b, config.access_b, tile.n),
    ):
        if tensors.blocks is None:
            strides = 0, 0
        elif operand.grid.layout == "swizzled":
            strides = swizzled_strides(gemm.k, gemm.span)
        else:
            first = tensors.data.dim() - 2
            strides = tensors.blocks.stride(first), tensors.blocks.stride(first + 1)
        data, width = as_stored(tensors.data, config.multiply == "bytes"), config.load_width(tile)
        arguments |= {
            side: descriptor(data, rows, width) if access == "descriptor" else data,
            f"stride_{side}": run_stride(tensors.data, access),
            f"scale_{side}": tensors.scale,
            f"blocks_{side}": tensors.blocks,
            f"row_stride_{side}": strides[0],
            f"k_stride_{side}": strides[1],
        }
    return arguments | {"num_warps": tile.num_warps, "num_stages": tile.num_stages}


def run_stride(matrix: torch.Tensor, access: Access = "k_contiguous") -> int:
    """The step between contiguous runs. A lone run reports any stride, so it gets its length."""
    outer, inner = (-1, -2) if access == "row_contiguous" else (-2, -1)
    return max(matrix.stride(outer), matrix.shape[inner])


def descriptor(data: torch.Tensor, rows: int, width: int) -> object:
    from triton.tools.tensor_descriptor import TensorDescriptor  # absent in Triton-Ascend 3.2

    shape = [data.shape[:-1].numel(), data.shape[-1]]  # a stack is read as one tall matrix
    return TensorDescriptor(data, shape, [run_stride(data), 1], [rows, width])
