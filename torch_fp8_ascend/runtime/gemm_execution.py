"""Lays a GEMM's tensors out, and runs it on a given path."""

from dataclasses import replace

import torch

from torch_fp8_ascend.backends.ascend.nz import plain_format, stays_nz
from torch_fp8_ascend.backends.request import Memory, Request, in_fours
from torch_fp8_ascend.backends.target import Target, Vendor
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.reference import codecs
from torch_fp8_ascend.reference.gemm import unrounded
from torch_fp8_ascend.runtime.launch_cache import launch_all
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.strides import block_scales, rows_by_k, vector
from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.layouts import is_k_major, row_strides
from torch_fp8_ascend.scaling.sizes import (
    ALIGNMENT,
    MAX_DIMENSION,
    needs_long_offsets,
    outer_stride,
)


def lay_out(
    call: Call[torch.Tensor], gemm: Gemm, out: torch.Tensor | None = None
) -> tuple[Inputs, Request]:
    b_nz = stays_nz(call.b, gemm)
    weight = call.b if b_nz else plain_format(call.b)
    a, a_k_major, a_scales_k_major = _lay_out(plain_format(call.a), call.scaling_a, gemm.a)
    b, b_k_major, b_scales_k_major = _lay_out(weight, call.scaling_b, gemm.b)
    vectors = call.bias, call.scale_result if gemm.out_dtype in FP8_MAX else None, call.offs
    many_results = torch.Size(gemm.out_shape).numel() > MAX_DIMENSION
    row_bytes = gemm.n * gemm.out_dtype.itemsize
    memory = Memory(
        a_k_major,
        b_k_major,
        aligned=_is_aligned(a.data) and _is_aligned(b.data),
        scales_k_major=a_scales_k_major and b_scales_k_major,
        scales_in_fours=in_fours(gemm, a_scales_k_major, b_scales_k_major)
        and all(_rows_start_words(x.blocks, y) for x, y in ((a, gemm.a), (b, gemm.b))),
        long_offsets=many_results or needs_long_offsets(a.data, b.data, a.blocks, b.blocks, out),
        out_aligned=row_bytes % ALIGNMENT == 0 if out is None else _is_aligned(out),
        b_nz=b_nz,
    )
    inputs = Inputs(a, b, *(None if x is None else vector(x) for x in vectors))
    return inputs, Request.of(call, gemm, memory)


def run(
    target: Target, gemm: Gemm, inputs: Inputs, path: Path, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, list[Launch]]:
    """The result, which only our own kernels write into `out`, and their launches."""
    if path.kind == "vendor" and target.vendor:
        return _run_vendor(target, target.vendor, gemm, inputs)
    inputs = replace(inputs, b=replace(inputs.b, data=plain_format(inputs.b.data)))
    if path.kind == "torch":
        return codecs.encode(unrounded(gemm, inputs), gemm.out_dtype), []
    if out is None:
        out = inputs.a.data.new_empty(gemm.out_shape, dtype=gemm.out_dtype)
    launches = target.builder(gemm, path.config).launches(inputs, out)
    launch_all(target, path.config, out.device, launches)
    return out, launches


def _run_vendor(
    target: Target, vendor: Vendor, gemm: Gemm, inputs: Inputs
) -> tuple[torch.Tensor, list[Launch]]:
    if inputs.offs is not None:  # a running maximum, since CANN lists no cummax for a 950
        ends = inputs.offs.expand(len(inputs.offs), -1).tril().amax(1).clamp(0, gemm.m)
        inputs = replace(inputs, offs=ends.long())
    result, launches = vendor.run(gemm, inputs)
    launch_all(target, None, result.device, launches)
    if inputs.offs is not None:
        from torch_fp8_ascend.kernels.gemm.tail import zero_tail_kernel  # imports Triton

        grid, block = (target.vector.programs, 1, 1), target.vector.block
        sizes = {"groups": len(ends), "N": gemm.n, "size": result.numel(), "BLOCK": block}
        launch = Launch(zero_tail_kernel, grid, out=result, ends=inputs.offs, **sizes)
        launch_all(target, None, result.device, [launch])
    if result.dtype != gemm.out_dtype:
        return torch.ops.fp8_ascend.cast.default(result, result.new_ones(1), gemm.out_dtype), []
    return result, launches


def _lay_out(
    data: torch.Tensor, scaling: Scaling[torch.Tensor], operand: Operand
) -> tuple[Tensors, bool, bool]:
    """Also says whether the data, and whether its block scales, are contiguous along K."""
    data, k_major = rows_by_k(data, operand.k_dim)
    scale, blocks = scaling.split(has_blocks=bool(operand.recipe.span))
    scales_k_major = False
    if blocks is not None:
        blocks = block_scales(blocks, operand.grid, stacked=data.dim() == 3)
        k_stride = blocks.stride(-2 if operand.grid.layout == "pairs" else -1)
        scales_k_major = is_k_major(operand.grid, k_stride)
    return Tensors(data, None if scale is None else vector(scale), blocks), k_major, scales_k_major


def _rows_start_words(blocks: torch.Tensor | None, operand: Operand) -> bool:
    if blocks is None:
        return True
    return not any(x % 4 for x in (blocks.data_ptr(), *row_strides(blocks.stride(), operand.grid)))


def _is_aligned(operand: torch.Tensor) -> bool:
    """A stack must also be one tall matrix, with 32-bit row numbers."""
    stride, rows = outer_stride(operand), operand.shape[-2]
    is_one_matrix = operand.dim() == 2 or len(operand) == 1 or operand.stride(0) == rows * stride
    return (
        is_one_matrix
        and operand.numel() > 0
        and operand.shape[:-1].numel() <= MAX_DIMENSION
        and (operand.data_ptr() | stride * operand.itemsize) % ALIGNMENT == 0
    )
