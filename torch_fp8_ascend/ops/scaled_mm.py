"""Runs a described GEMM eagerly: lays its tensors out, plans, and launches."""

import torch

from torch_fp8_ascend.kernels.operands import Tensors, run_stride
from torch_fp8_ascend.ops import record
from torch_fp8_ascend.ops.layouts import (
    block_scales,
    copy_into,
    copyable,
    on_device_of,
    rows_by_k,
    vector,
)
from torch_fp8_ascend.ops.npu_format import is_plain
from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.layouts import is_k_contiguous
from torch_fp8_ascend.scaling.sizes import MAX_DIMENSION, contiguous_dim
from torch_fp8_ascend.targets.plan import DESCRIPTOR_ALIGNMENT, Memory, plan_gemm
from torch_fp8_ascend.targets.target import Target


def scaled_mm(
    op: object, call: Call[torch.Tensor], gemm: Gemm, target: Target, out: torch.Tensor | None
) -> torch.Tensor:
    if out is not None and _can_write_in_place(out, call, gemm):
        result = out
    else:
        result = call.a.new_empty(gemm.out_shape, dtype=gemm.out_dtype)
    if result.numel() == 0 or (gemm.groups.count if gemm.groups else gemm.k) == 0:
        record.note(op, gemm.recipe, "torch", "a size is 0")
        _write_empty_sum(None if gemm.groups else call.bias, call.scale_result, result)
    else:
        _launch(op, call, gemm, target, result)
    return result if out is None or out is result else copy_into(out, result)


def _launch(
    op: object, call: Call[torch.Tensor], gemm: Gemm, target: Target, out: torch.Tensor
) -> None:
    # These import Triton.
    from torch_fp8_ascend.kernels.gemm import launch_gemm
    from torch_fp8_ascend.kernels.grouped import launch_grouped

    a, a_k_contiguous, a_scales_contiguous = _lay_out(call.a, call.scaling_a, gemm.a)
    b, b_k_contiguous, b_scales_contiguous = _lay_out(call.b, call.scaling_b, gemm.b)
    memory = Memory(
        a_k_contiguous,
        b_k_contiguous,
        aligned=_suits_descriptor(a.data) and _suits_descriptor(b.data),
        scales_k_contiguous=a_scales_contiguous and b_scales_contiguous,
    )
    config = plan_gemm(target, gemm, memory)
    record.note_gemm(op, gemm, "triton", target, config)
    bias, scale_result, offs = (
        None if tensor is None else vector(tensor)
        for tensor in (call.bias, call.scale_result if out.dtype in FP8_MAX else None, call.offs)
    )
    with on_device_of(out):
        if gemm.groups:
            launch_grouped(gemm, gemm.groups, config, a, b, out, bias, scale_result, offs)
        else:
            launch_gemm(gemm, config, a, b, out, bias, scale_result)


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


def _write_empty_sum(
    bias: torch.Tensor | None, scale_result: torch.Tensor | None, out: torch.Tensor
) -> None:
    """The bias, or zeros. The scales play no part: those of an empty row may be infinite."""
    row = out.new_zeros(out.shape[-1], dtype=torch.float32)
    if bias is not None:
        row += bias.reshape(-1)
    if limit := FP8_MAX.get(out.dtype):
        if scale_result is not None:
            row *= scale_result.reshape(())
        row.clamp_(-limit, limit)
    copyable(out).copy_(copyable(row.to(out.dtype)))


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


def _can_write_in_place(out: torch.Tensor, call: Call[torch.Tensor], gemm: Gemm) -> bool:
    if not is_plain(out):
        raise ScaledMMError("out must be in the ND format, but is in a private one such as NZ")
    if out.shape != (gemm.m, gemm.n):
        return False
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ScaledMMError(f"out must not overlap itself, but has strides {out.stride()}")
    return contiguous_dim(out.shape, out.stride(), preferred=1) == 1 and not any(
        tensor is not None and _overlaps(out, tensor) for _, tensor in call.tensors
    )


def _overlaps(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Errs towards True, which costs only a copy."""
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
