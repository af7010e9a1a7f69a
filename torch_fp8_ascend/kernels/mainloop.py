"""The scaled GEMM of one output tile, shared by the eager kernel and the Inductor template.

The template splices in the text of these functions, so they may name only `tl`, each other and
those that they import. They must stay within what Triton-Ascend 3.2 parses, except under a switch
that no Ascend tile sets.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.blocks import add_scaled, mx_codes, nvfp4_scales, step_scales
from torch_fp8_ascend.kernels.codecs import decode, widen
from torch_fp8_ascend.kernels.hints import finished_here
from torch_fp8_ascend.kernels.scales import load_scale, saturate


@triton.jit
def load_block(
    operand: tl.tensor,
    row0: tl.tensor,
    k0: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACCESS: tl.constexpr,
) -> tl.tensor:
    """A [BLOCK_ROWS, BLOCK_K] block of an operand, with zeros past its edges.

    Ascend moves a block straight into L1 only if its last axis has a compile-time stride of 1
    and its address holds no `%`. So each layout loads in memory order, and tails are masked.
    """
    if ACCESS == "descriptor":
        block = operand.load([row0, k0])
    else:
        row = row0 + tl.arange(0, BLOCK_ROWS)
        k = k0 + tl.arange(0, BLOCK_K)
        if ACCESS == "k_contiguous":
            mask = (row[:, None] < rows) & (k[None, :] < K)
            block = tl.load(operand + row[:, None] * stride + k[None, :], mask, 0.0)
        else:
            mask = (k[:, None] < K) & (row[None, :] < rows)
            block = tl.trans(tl.load(operand + k[:, None] * stride + row[None, :], mask, 0.0))
    return block


@triton.jit
def empty_sum(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    return acc


# fmt: off
@triton.jit
def multiply_add(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, FORMAT_A: tl.constexpr, FORMAT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr,
) -> tl.tensor:
    """acc + x @ w.T, or with SWAP its transpose."""
    if MULTIPLY != "fp8":
        x, w = widen(x, w, FORMAT_A, FORMAT_B)
    if SWAP:
        x, w = w, x
    # Triton's own promotion makes Hopper wait for each of its matrix instructions in turn.
    if x.shape[1] == PROMOTE_EVERY:
        acc += tl.dot(x, tl.trans(w))
    else:
        acc = tl.dot(x, tl.trans(w), acc, max_num_imprecise_acc=PROMOTE_EVERY)
    return acc


@triton.jit
def multiply_add_fp4(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, scale_x: tl.tensor, scale_w: tl.tensor,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """The order of a sum is free, so the even and the odd k are each a product of their own."""
    for shift in tl.static_range(0, 8, 4):
        left = decode((x >> shift) & 15, "e2m1")
        right = decode((w >> shift) & 15, "e2m1")
        if scale_x is not None:
            left, right = left * scale_x, right * scale_w
        acc = multiply_add(acc, left, right, None, None, "widened", None, SWAP)
    return acc


@triton.jit
def short_products(
    a: tl.tensor, b: tl.tensor, m0: tl.tensor, n0: tl.tensor, k0: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACCESS_A: tl.constexpr, ACCESS_B: tl.constexpr, LENGTH: tl.constexpr, SWAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step along K, as separate FP8 products of LENGTH terms each."""
    products = ()
    for first in tl.static_range(0, BLOCK_K, LENGTH):
        w = load_block(b, n0, k0 + first, N, K, stride_b, BLOCK_N, LENGTH, ACCESS_B)
        x = load_block(a, m0, k0 + first, M, K, stride_a, BLOCK_M, LENGTH, ACCESS_A)
        empty = empty_sum(BLOCK_M, BLOCK_N, SWAP)
        products += (multiply_add(empty, x, w, None, None, "fp8", None, SWAP),)  # type: ignore
    return products


@triton.jit
def add_all(acc: tl.tensor, products: tl.tensor) -> tl.tensor:
    for index in tl.static_range(len(products)):
        acc += products[index]
    return acc


@triton.jit
def tile_product(
    a: tl.tensor, b: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    start: tl.tensor, stop: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor,
    blocks_a: tl.tensor, blocks_b: tl.tensor, shift_a: tl.tensor, shift_b: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACCESS_A: tl.constexpr, FORMAT_A: tl.constexpr, RECIPE_A: tl.constexpr, LAYOUT_A: tl.constexpr,
    ACCESS_B: tl.constexpr, FORMAT_B: tl.constexpr, RECIPE_B: tl.constexpr, LAYOUT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr,
    HALVES: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
    DEFERRED: tl.constexpr, EARLY_SCALES: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile of A @ B over k from `start` to `stop`, with the scales that change along K.

    `blocks_a` holds those of A, or is None. Its row r belongs to A's row r + shift_a.
    """
    ROWS: tl.constexpr = BLOCK_M // HALVES
    PACKED: tl.constexpr = 2 if FORMAT_B == "e2m1" else 1
    acc, other_half = empty_sum(ROWS, BLOCK_N, SWAP), empty_sum(ROWS, BLOCK_N, SWAP)
    R, c0, C = M - shift_a, n0 - shift_b, N - shift_b
    # Loaded together, two halves share a barrier, but block scales then spill out of registers.
    TOGETHER: tl.constexpr = (HALVES == 2) and (blocks_b is None)
    AHEAD: tl.constexpr = EARLY_SCALES and (blocks_b is not None)
    if AHEAD:  # each step then loads the scales of the next
        k = tl.minimum(start, stop - 1)
        next_w = step_scales(blocks_b, c0, C, k, row_stride_b, k_stride_b,
                             BLOCK_N, RECIPE_B, LAYOUT_B, 1 if SWAP else 0)
        next_x = step_scales(blocks_a, m0 - shift_a, R, k, row_stride_a, k_stride_a,
                             ROWS, RECIPE_A, LAYOUT_A, 0 if SWAP else 1)
        next_half = step_scales(blocks_a, m0 + BLOCK_M - ROWS - shift_a, R, k, row_stride_a,
                                k_stride_a, ROWS, RECIPE_A, LAYOUT_A, 0 if SWAP else 1)
    if DEFERRED:
        products = (acc,) * (BLOCK_K // PROMOTE_EVERY)
    # Given to the loop, the stages would take the scales through shared memory.
    LOOP_STAGES: tl.constexpr = None if AHEAD else STAGES
    for k0 in tl.range(start, stop, BLOCK_K, num_stages=LOOP_STAGES, loop_unroll_factor=UNROLL):
        if DEFERRED:
            # Triton waits for a product at once, unless only a branch reads it. This way the next
            # loads are issued while the matrix unit works.
            products = short_products(a, b, m0, n0, k0, M, N, stop, stride_a, stride_b, BLOCK_M,
                                      BLOCK_N, BLOCK_K, ACCESS_A, ACCESS_B, PROMOTE_EVERY, SWAP)
            if k0 + BLOCK_K < stop:
                acc = add_all(acc, products)
        else:
            k = tl.minimum(k0 + BLOCK_K, stop - 1) if AHEAD else k0
            w = load_block(b, n0, k0 // PACKED, N, stop // PACKED, stride_b,
                           BLOCK_N, BLOCK_K // PACKED, ACCESS_B)
            if blocks_b is None:
                scale_w = 1.0
            elif MULTIPLY == "dot_scaled":
                scale_w = mx_codes(blocks_b, c0, C, k, stop, row_stride_b, BLOCK_N, BLOCK_K)
            elif RECIPE_B == "1x16":
                scale_w = nvfp4_scales(blocks_b, c0, C, k, stop, row_stride_b, k_stride_b,
                                       BLOCK_N, BLOCK_K, LAYOUT_B)
            else:
                scale_w = step_scales(blocks_b, c0, C, k, row_stride_b, k_stride_b,
                                      BLOCK_N, RECIPE_B, LAYOUT_B, 1 if SWAP else 0)
            if AHEAD:
                scale_w, next_w = next_w, scale_w
            if TOGETHER:
                x = load_block(a, m0, k0, M, stop, stride_a, ROWS, BLOCK_K, ACCESS_A)
                below = load_block(a, m0 + ROWS, k0, M, stop, stride_a, ROWS, BLOCK_K, ACCESS_A)
            for half in tl.static_range(HALVES):
                if not TOGETHER:
                    x = load_block(a, m0 + half * ROWS, k0 // PACKED, M, stop // PACKED, stride_a,
                                   ROWS, BLOCK_K // PACKED, ACCESS_A)
                elif half == 1:
                    x = below
                r0 = m0 + half * ROWS - shift_a
                if blocks_b is None:
                    acc = multiply_add(acc, x, w, FORMAT_A, FORMAT_B, MULTIPLY, PROMOTE_EVERY, SWAP)
                elif MULTIPLY == "dot_scaled":
                    scale_x = mx_codes(blocks_a, r0, R, k, stop, row_stride_a, ROWS, BLOCK_K)
                    acc = tl.dot_scaled(x, scale_x, FORMAT_A, tl.trans(w), scale_w, FORMAT_B, acc)
                elif RECIPE_B == "1x16":
                    scale_x = nvfp4_scales(blocks_a, r0, R, k, stop, row_stride_a, k_stride_a,
                                           ROWS, BLOCK_K, LAYOUT_A)
                    acc = multiply_add_fp4(acc, x, w, scale_x, scale_w, SWAP)
                else:  # a step is one block, whose product is scaled as it joins the sum
                    if blocks_a is not None:
                        scale_x = step_scales(blocks_a, r0, R, k, row_stride_a, k_stride_a,
                                              ROWS, RECIPE_A, LAYOUT_A, 0 if SWAP else 1)
                    if AHEAD:
                        if half == 0:
                            scale_x, next_x = next_x, scale_x
                        else:
                            scale_x, next_half = next_half, scale_x
                    step = empty_sum(ROWS, BLOCK_N, SWAP)
                    if FORMAT_B == "e2m1":
                        step = multiply_add_fp4(step, x, w, None, None, SWAP)
                    else:
                        step = multiply_add(step, x, w, FORMAT_A, FORMAT_B, MULTIPLY, None, SWAP)
                    acc = add_scaled(acc, step, None if blocks_a is None else scale_x, scale_w,
                                     RECIPE_B, MULTIPLY)
                if HALVES == 2:
                    acc, other_half = other_half, finished_here(acc) if half == 0 else acc
    if DEFERRED:
        acc = add_all(acc, products)
    if HALVES == 2:
        acc = tl.reshape(tl.permute(tl.join(acc, other_half), (2, 0, 1)), [BLOCK_M, BLOCK_N])
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def scale_tile(
    acc: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, RECIPE_A: tl.constexpr, RECIPE_B: tl.constexpr,
) -> tl.tensor:
    """Applies the scales that are the same all along K."""
    if scale_a is not None:
        acc = acc * load_scale(scale_a, m, M, RECIPE_A, 1)
    if scale_b is not None:
        acc = acc * load_scale(scale_b, n, N, RECIPE_B, 0)
    return acc
# fmt: on


@triton.jit
def sum_splits(
    partials: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Adds the [SPLITS, M, N] parts of a split sum in a fixed order, so that results repeat."""
    first = partials + m[:, None] * N + n[None, :]
    mask = (m[:, None] < M) & (n[None, :] < N)
    acc = tl.load(first, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        acc += tl.load(first + split * M * N, mask, 0.0)
    return acc


@triton.jit
def finish_tile(
    acc: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    bias: tl.tensor,
    scale_result: tl.tensor,
    SATURATE_AT: tl.constexpr,
) -> tl.tensor:
    """(acc + bias) * scale_result of a scaled tile in fp32, ready for its one rounding."""
    if bias is not None:
        acc = acc + tl.load(bias + n, n < N, 0.0).to(tl.float32)[None, :]
    if scale_result is not None:
        acc = acc * tl.load(scale_result)
    if SATURATE_AT is not None:
        acc = saturate(acc, SATURATE_AT)
    return acc
