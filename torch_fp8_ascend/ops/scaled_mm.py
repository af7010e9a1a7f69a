"""Runs a described GEMM eagerly: lays its tensors out, plans, and launches."""

import torch

from torch_fp8_ascend.ops import record
from torch_fp8_ascend.ops.layouts import copy_into, copyable, on_device_of, rows_by_k, vector
from torch_fp8_ascend.ops.npu_format import is_plain
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.sizes import contiguous_dim
from torch_fp8_ascend.targets.plan import DESCRIPTOR_ALIGNMENT, Memory, plan_gemm
from torch_fp8_ascend.targets.target import Target


def scaled_mm(
    op: object, call: Call[torch.Tensor], gemm: Gemm, target: Target, out: torch.Tensor | None
) -> torch.Tensor:
    if out is not None and _can_write_in_place(out, call, gemm):
        result = out
    else:
        result = call.a.new_empty((gemm.m, gemm.n), dtype=gemm.out_dtype)
    if result.numel() == 0 or gemm.k == 0:
        record.note(op, gemm.recipe, "torch", "a size is 0")
        _write_empty_sum(call, result)
    else:
        _launch(op, call, gemm, target, result)
    return result if out is None or out is result else copy_into(out, result)


def _launch(
    op: object, call: Call[torch.Tensor], gemm: Gemm, target: Target, out: torch.Tensor
) -> None:
    from torch_fp8_ascend.kernels.gemm import launch_gemm  # imports Triton

    a, a_k_contiguous = rows_by_k(call.a, gemm.a.k_dim)
    b, b_k_contiguous = rows_by_k(call.b, gemm.b.k_dim)
    memory = Memory(a_k_contiguous, b_k_contiguous, _is_aligned(a) and _is_aligned(b))
    config = plan_gemm(target, gemm, memory)
    record.note_gemm(op, gemm, "triton", target, config)
    scale_result = call.scale_result if gemm.out_dtype in FP8_MAX else None
    with on_device_of(out):
        launch_gemm(
            gemm,
            config,
            a=a,
            b=b,
            out=out,
            scale_a=vector(*call.scaling_a.tensors) if call.scaling_a.tensors else None,
            scale_b=vector(call.scaling_b.tensors[0]),
            bias=None if call.bias is None else vector(call.bias),
            scale_result=None if scale_result is None else vector(scale_result),
        )


def _write_empty_sum(call: Call[torch.Tensor], out: torch.Tensor) -> None:
    """The bias, or zeros. The scales play no part: those of an empty row may be infinite."""
    row = out.new_zeros(out.shape[1], dtype=torch.float32)
    if call.bias is not None:
        row += call.bias.reshape(-1)
    if limit := FP8_MAX.get(out.dtype):
        if call.scale_result is not None:
            row *= call.scale_result.reshape(())
        row.clamp_(-limit, limit)
    copyable(out).copy_(copyable(row.to(out.dtype)))


def _is_aligned(operand: torch.Tensor) -> bool:
    stride = max(operand.stride(0), operand.shape[1]) * operand.itemsize
    return operand.data_ptr() % DESCRIPTOR_ALIGNMENT == stride % DESCRIPTOR_ALIGNMENT == 0


def _can_write_in_place(out: torch.Tensor, call: Call[torch.Tensor], gemm: Gemm) -> bool:
    if not is_plain(out):
        raise ScaledMMError("out must be in the ND format, but is in a private one such as NZ")
    if out.shape != (gemm.m, gemm.n):
        return False
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ScaledMMError(f"out must not overlap itself, but has strides {out.stride()}")
    scales = *call.scaling_a.tensors, *call.scaling_b.tensors, call.scale_result
    return contiguous_dim(out.shape, out.stride(), preferred=1) == 1 and not any(
        tensor is not None and _overlaps(out, tensor)
        for tensor in (call.a, call.b, call.bias, *scales)
    )


def _overlaps(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Errs towards True, which costs only a copy."""
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
