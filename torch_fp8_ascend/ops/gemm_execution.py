"""Lays a GEMM's tensors out, and runs it on a given path."""

import torch

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.operands import Inputs, Tensors, run_stride
from torch_fp8_ascend.ops import codes, plain_gemm, vendor
from torch_fp8_ascend.ops.layouts import block_scales, rows_by_k, run_on_device_of, vector
from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.layouts import is_k_contiguous
from torch_fp8_ascend.scaling.sizes import MAX_DIMENSION, needs_long_offsets
from torch_fp8_ascend.targets.paths import Path, Request
from torch_fp8_ascend.targets.plan import DESCRIPTOR_ALIGNMENT, Memory


def lay_out(
    call: Call[torch.Tensor], gemm: Gemm, out: torch.Tensor | None
) -> tuple[Inputs, Request]:
    a, a_k_contiguous, a_scales_contiguous = _lay_out(call.a, call.scaling_a, gemm.a)
    b, b_k_contiguous, b_scales_contiguous = _lay_out(call.b, call.scaling_b, gemm.b)
    bias, scale_result, offs = (
        None if tensor is None else vector(tensor)
        for tensor in (
            call.bias,
            call.scale_result if gemm.out_dtype in FP8_MAX else None,
            call.offs,
        )
    )
    many_results = torch.Size(gemm.out_shape).numel() > MAX_DIMENSION
    memory = Memory(
        a_k_contiguous,
        b_k_contiguous,
        aligned=_suits_descriptor(a.data) and _suits_descriptor(b.data),
        scales_k_contiguous=a_scales_contiguous and b_scales_contiguous,
        long_offsets=many_results or needs_long_offsets(a.data, b.data, a.blocks, b.blocks, out),
        out_aligned=(
            gemm.n * gemm.out_dtype.itemsize % DESCRIPTOR_ALIGNMENT == 0
            if out is None
            else _suits_descriptor(out)
        ),
    )
    return Inputs(a, b, bias, scale_result, offs), Request.of(call, gemm, memory)


def run(path: Path[GemmConfig], gemm: Gemm, inputs: Inputs) -> torch.Tensor:
    if path.config is not None:
        return run_kernels(path.config, gemm, inputs, None)[0]
    if path.kind != "vendor":
        return codes.encode(plain_gemm.unrounded(gemm, inputs, torch.float32), gemm.out_dtype)
    result = vendor.quant_matmul(gemm, inputs)
    if result.dtype == gemm.out_dtype:
        return result
    return torch.ops.fp8_ascend.cast.default(result, result.new_ones(1), gemm.out_dtype)


def run_kernels(
    config: GemmConfig, gemm: Gemm, inputs: Inputs, out: torch.Tensor | None
) -> tuple[torch.Tensor, list[Launch]]:
    # These import Triton.
    from torch_fp8_ascend.kernels.gemm import gemm_launches
    from torch_fp8_ascend.kernels.grouped import grouped_launch

    if out is None:
        out = inputs.a.data.new_empty(gemm.out_shape, dtype=gemm.out_dtype)
    given = gemm, config, inputs, out
    launches = [grouped_launch(*given)] if gemm.groups else gemm_launches(*given)
    run_on_device_of(out, launches)
    return out, launches


def _lay_out(
    data: torch.Tensor, scaling: Scaling[torch.Tensor], operand: Operand
) -> tuple[Tensors, bool, bool]:
    """Also says whether the data, and whether its block scales, are contiguous along K."""
    data, k_contiguous = rows_by_k(data, operand.k_dim)
    scale, blocks = scaling.split(has_blocks=bool(operand.recipe.span))
    scales_contiguous = False
    if blocks is not None:
        blocks = block_scales(blocks, operand.grid, stacked=data.dim() == 3)
        k_stride = blocks.stride(-2 if operand.grid.layout == "pairs" else -1)
        scales_contiguous = is_k_contiguous(operand.grid, k_stride)
    tensors = Tensors(data, None if scale is None else vector(scale), blocks)
    return tensors, k_contiguous, scales_contiguous


def _suits_descriptor(operand: torch.Tensor) -> bool:
    """A stack must also be one tall matrix, with 32-bit row numbers."""
    stride, rows = run_stride(operand), operand.shape[-2]
    is_one_matrix = operand.dim() == 2 or len(operand) == 1 or operand.stride(0) == rows * stride
    return (
        is_one_matrix
        and operand.numel() > 0
        and operand.shape[:-1].numel() <= MAX_DIMENSION
        and (operand.data_ptr() | stride * operand.itemsize) % DESCRIPTOR_ALIGNMENT == 0
    )
