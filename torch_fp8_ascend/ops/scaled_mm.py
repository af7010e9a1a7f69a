"""Runs a described GEMM eagerly: lays its tensors out, plans, and launches."""

import contextlib

import torch

from torch_fp8_ascend.ops import record
from torch_fp8_ascend.ops.npu_format import is_plain, plain_format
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


def copy_into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        out.resize_(result.shape)
    _copyable(out).copy_(_copyable(result))
    return out


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever one its arguments are on."""
    if tensor.is_cpu:
        return contextlib.nullcontext()
    return torch.get_device_module(tensor.device.type).device(tensor.device.index)


def _launch(
    op: object, call: Call[torch.Tensor], gemm: Gemm, target: Target, out: torch.Tensor
) -> None:
    from torch_fp8_ascend.kernels.gemm import launch_gemm  # imports Triton

    a, a_k_contiguous = _rows_by_k(call.a, gemm.a.k_dim)
    b, b_k_contiguous = _rows_by_k(call.b, gemm.b.k_dim)
    memory = Memory(a_k_contiguous, b_k_contiguous, _is_aligned(a) and _is_aligned(b))
    config = plan_gemm(target, gemm, memory)
    record.note(op, gemm.recipe, "triton", f"cheapest tile for {target.name}", config.tile)
    with on_device_of(out):
        launch_gemm(
            gemm,
            config,
            a=a,
            b=b,
            out=out,
            scale_a=_vector(call.scaling_a.tensors[0]),
            scale_b=_vector(call.scaling_b.tensors[0]),
            bias=_vector(call.bias),
            scale_result=_vector(call.scale_result) if gemm.out_dtype in FP8_MAX else None,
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
    _copyable(out).copy_(_copyable(row.to(out.dtype)))


def _rows_by_k(operand: torch.Tensor, k_dim: int) -> tuple[torch.Tensor, bool]:
    """The operand as (rows, K) with one dimension contiguous, and whether that one is K."""
    operand = plain_format(operand)
    if k_dim == 0:
        operand = operand.t()
    inner = contiguous_dim(operand.shape, operand.stride(), preferred=1)
    if inner is None:
        return _copyable(operand).contiguous().view(operand.dtype), True
    return operand, inner == 1


def _vector(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else plain_format(tensor).contiguous()


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 as bytes, since not every NPU can copy an FP8 dtype."""
    return tensor.view(torch.uint8) if tensor.dtype in FP8_MAX else tensor


def _is_aligned(operand: torch.Tensor) -> bool:
    stride = max(operand.stride(0), operand.shape[1])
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
    """Conservative: Inductor and users carve disjoint tensors out of one storage too."""
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
