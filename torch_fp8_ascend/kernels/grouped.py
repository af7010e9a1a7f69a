"""The grouped GEMM: every program walks all the groups, and takes its turn at their tiles."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import narrow
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.hints import await_inputs
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.mainloop import finish_tile, scale_tile, tile_product
from torch_fp8_ascend.kernels.operands import Inputs, as_stored, operand_arguments, run_stride
from torch_fp8_ascend.kernels.schedule import tile_origin
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.recipes import Recipe


# fmt: off
@triton.jit
def _moved(pointer: tl.tensor, count: tl.tensor, step: tl.tensor) -> tl.tensor:
    return pointer + tl.cast(count, tl.int64) * step


@triton.jit
def _group_data(
    data: tl.tensor, group: tl.tensor, step: tl.tensor, k_skipped: tl.tensor, stride: tl.tensor,
    ACCESS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A group's matrix, and the row that it starts at: a descriptor cannot be moved."""
    if ACCESS == "descriptor":
        first = group * step
    else:
        first = 0
        data = _moved(data, group, step)
        data = _moved(data, k_skipped, stride if ACCESS == "row_contiguous" else 1)
    return data, first


@triton.jit
def _group_blocks(
    blocks: tl.tensor, group: tl.tensor, step: tl.tensor, size: tl.tensor,
    start: tl.tensor, stop: tl.tensor, tiles_before: tl.tensor, rows: tl.tensor,
    row_stride: tl.tensor, LAYOUT: tl.constexpr, CUT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A group's block scales, the row that they start at, their stride, and whether they exist.

    Swizzled scales are padded group by group, so where a group's lie depends on all before it.
    """
    first, exist = 0, True
    if CUT is None:
        blocks = _moved(blocks, group, step)
    elif LAYOUT == "swizzled":
        tiles = tl.cdiv(stop - start, 128)
        if CUT == "k":
            tile_size, row_stride = tl.cdiv(rows, 128) * 512, tiles * 512
        else:
            tile_size, first = row_stride, start
        exist = tl.cast(tiles_before + tiles, tl.int64) * tile_size <= size
        blocks = _moved(blocks, tiles_before, tile_size)
    return blocks, first, row_stride, exist


@triton.jit(do_not_specialize=["M", "groups", "k_stride_a", "size_a", "size_b"])
def grouped_mm_kernel(
    offs: tl.tensor, groups: tl.tensor, size_a: tl.tensor, size_b: tl.tensor,
    step_a: tl.tensor, step_scale_a: tl.tensor, step_blocks_a: tl.tensor, step_out: tl.tensor,
    step_b: tl.tensor, step_scale_b: tl.tensor, step_blocks_b: tl.tensor, step_bias: tl.tensor,
    a: tl.tensor, b: tl.tensor, out: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACCESS_A: tl.constexpr, FORMAT_A: tl.constexpr, RECIPE_A: tl.constexpr, LAYOUT_A: tl.constexpr,
    ACCESS_B: tl.constexpr, FORMAT_B: tl.constexpr, RECIPE_B: tl.constexpr, LAYOUT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr,
    HALVES: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
    DEFERRED: tl.constexpr, EARLY_SCALES: tl.constexpr,
    SATURATE_AT: tl.constexpr, LONG_OFFSETS: tl.constexpr, OVERLAP: tl.constexpr,
    CUT: tl.constexpr, CUT_A: tl.constexpr, CUT_B: tl.constexpr, K_PARTS: tl.constexpr,
) -> None:
    """Each `step_` leads from one group's tensor to the next, and is 0 where they share one."""
    await_inputs(OVERLAP)
    if LONG_OFFSETS:
        stride_a, stride_b = tl.cast(stride_a, tl.int64), tl.cast(stride_b, tl.int64)
        row_stride_a, k_stride_a = tl.cast(row_stride_a, tl.int64), tl.cast(k_stride_a, tl.int64)
        row_stride_b, k_stride_b = tl.cast(row_stride_b, tl.int64), tl.cast(k_stride_b, tl.int64)
        stride_out = tl.cast(stride_out, tl.int64)
    length = M if CUT == "m" else N if CUT == "n" else K
    turn, start, padded_tiles = tl.program_id(0), 0, 0
    # One more round fills the rows or columns past the last offset with zeros.
    for index in range(groups + (1 if (CUT == "m") or (CUT == "n") else 0)):
        group = tl.minimum(index, groups - 1)
        stop = length
        if CUT is not None:  # whatever the offsets hold, groups stay in order and in bounds
            given = tl.where(index < groups, tl.load(offs + group), length)
            stop = tl.minimum(tl.maximum(given, start), length)
        m_start, m_stop, n_start, n_stop, k_start, k_stop, k_skipped = 0, M, 0, N, 0, K, 0
        if CUT == "m":
            m_start, m_stop = start, stop
        elif CUT == "n":
            n_start, n_stop = start, stop
        elif CUT == "k":
            if LAYOUT_A == "swizzled":  # its blocks start afresh with each group
                k_skipped, k_stop = start, stop - start
            else:
                k_start, k_stop = start, stop

        rows, columns = m_stop - m_start, n_stop - n_start
        tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(columns, BLOCK_N)
        # Triton 3.6 drops a loop-carried value that only bounds an inner loop, so this counts laps.
        for lap in range(tl.cdiv(tiles - turn, tl.num_programs(0))):
            tile = turn + lap * tl.num_programs(0)
            m0, n0 = tile_origin(tile, rows, columns, BLOCK_M, BLOCK_N, GROUP_M)
            m0, n0 = m0 + m_start, n0 + n_start
            x, first_a = _group_data(a, group, step_a, k_skipped, stride_a, ACCESS_A)
            w, first_b = _group_data(b, group, step_b, k_skipped, stride_b, ACCESS_B)
            end = tl.where(index < groups, k_stop, 0)
            is_empty = end <= k_start
            if blocks_b is not None:
                own_a, shift_a, own_stride_a, exist_a = _group_blocks(
                    blocks_a, group, step_blocks_a, size_a, start, stop, padded_tiles, M,
                    row_stride_a, LAYOUT_A, CUT_A)
                own_b, shift_b, own_stride_b, exist_b = _group_blocks(
                    blocks_b, group, step_blocks_b, size_b, start, stop, padded_tiles, N,
                    row_stride_b, LAYOUT_B, CUT_B)
                end = tl.where(exist_a & exist_b, end, 0)
            else:
                shift_a, shift_b, own_stride_a, own_stride_b = 0, 0, 0, 0

            # Cut along K, a sum may need a head up to a block's edge, and a tail: see `k_parts`.
            for part in tl.static_range(K_PARTS):
                low, high = k_start, end
                if K_PARTS > 1:
                    whole_start = tl.cdiv(k_start, BLOCK_K) * BLOCK_K
                    whole_stop = end // BLOCK_K * BLOCK_K if K_PARTS == 3 else end
                    if part == 0:
                        high = tl.minimum(whole_start, end)
                    elif part == 1:
                        low, high = whole_start, whole_stop
                    else:
                        low = tl.maximum(whole_start, whole_stop)
                product = tile_product(
                    x, w, first_a + m0, first_b + n0, first_a + m_stop, first_b + n_stop, low, high,
                    stride_a, stride_b, None if blocks_b is None else own_a,
                    None if blocks_b is None else own_b, first_a + shift_a, first_b + shift_b,
                    own_stride_a, k_stride_a, own_stride_b, k_stride_b, BLOCK_M, BLOCK_N, BLOCK_K,
                    ACCESS_A, FORMAT_A, RECIPE_A, LAYOUT_A, ACCESS_B, FORMAT_B, RECIPE_B, LAYOUT_B,
                    MULTIPLY, PROMOTE_EVERY, SWAP, HALVES, STAGES, UNROLL, DEFERRED, EARLY_SCALES)
                if part == 0:
                    acc = product
                else:
                    acc += product

            m = m0 + tl.arange(0, BLOCK_M)
            n = n0 + tl.arange(0, BLOCK_N)
            # An empty sum ignores its scales, which may be infinite. A limit of 0 loads them as 1.
            acc = scale_tile(
                acc, m, n, tl.where(is_empty, 0, m_stop), tl.where(is_empty, 0, n_stop),
                None if scale_a is None else _moved(scale_a, group, step_scale_a),
                None if scale_b is None else _moved(scale_b, group, step_scale_b),
                RECIPE_A, RECIPE_B)
            if (LAYOUT_A == "swizzled") or (LAYOUT_B == "swizzled"):
                acc += tl.where((exist_a & exist_b) | is_empty, 0.0, float("nan"))
            acc = finish_tile(
                acc, n, tl.where(index < groups, n_stop, 0),
                None if bias is None else _moved(bias, group, step_bias), scale_result, SATURATE_AT)
            target = _moved(out, group, step_out) + m[:, None] * stride_out + n[None, :]
            mask = (m[:, None] < m_stop) & (n[None, :] < n_stop)
            tl.store(target, narrow(acc, out, SATURATE_AT), mask)

        turn = (turn + tl.num_programs(0) - tiles % tl.num_programs(0)) % tl.num_programs(0)
        padded_tiles += tl.cdiv(stop - start, 128)
        start = stop
# fmt: on


def grouped_launch(gemm: Gemm, config: GemmConfig, inputs: Inputs, out: torch.Tensor) -> Launch:
    """`out` is contiguous."""
    groups = gemm.groups
    assert groups is not None
    arguments = operand_arguments(gemm, config, inputs)
    for side, tensors, operand, rows, access in (
        ("a", inputs.a, gemm.a, gemm.m, config.access_a),
        ("b", inputs.b, gemm.b, gemm.n, config.access_b),
    ):
        stacked, blocks = groups.is_stacked(side), tensors.blocks
        scales_each = rows if operand.recipe is Recipe.ROWWISE else 1
        step = rows if access == "descriptor" else tensors.data.stride(0)
        arguments |= {
            f"step_{side}": step if stacked else 0,
            f"step_scale_{side}": _step(tensors.scale, scales_each),
            f"step_blocks_{side}": blocks.stride(0) if stacked and blocks is not None else 0,
            f"size_{side}": 0 if blocks is None else blocks.numel(),
            f"CUT_{side.upper()}": None if stacked else groups.cut,
        }
        if operand.recipe is Recipe.BLOCK_128X128 and not stacked and groups.cut != "k":
            arguments[f"LAYOUT_{side.upper()}"] = "unaligned"  # strided, from any row
    return Launch(
        grouped_mm_kernel,
        (config.max_programs, 1, 1),
        offs=inputs.offs,
        groups=groups.count,
        out=as_stored(out, config.multiply == "bytes"),
        M=gemm.m,
        N=gemm.n,
        K=gemm.k,
        stride_out=run_stride(out),
        step_out=_step(out, gemm.m * gemm.n),
        bias=inputs.bias,
        step_bias=_step(inputs.bias, gemm.n),
        scale_result=inputs.scale_result,
        SATURATE_AT=FP8_MAX.get(out.dtype),
        LONG_OFFSETS=config.long_offsets,
        CUT=groups.cut,
        K_PARTS=config.k_parts,
        **arguments,
    )


def _step(tensor: torch.Tensor | None, each: int) -> int:
    """For a contiguous tensor of `each` elements, or of that many for each group."""
    return each if tensor is not None and tensor.numel() > each else 0
