"""Hopper's routing and scheduler for a mixture of experts. They search where Ascend's walk.

Here a gather or a reduction is cheap, and a chain of scalar loads is slow: walking 128 experts
takes 30 microseconds. Each program does one piece of work, and the chip deals them out.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.backends.hopper.ptx import pdl_wait, pdl_wait_and_launch_next
from torch_fp8_ascend.kernels.experts.routing import quantized_piece, row_scale
from torch_fp8_ascend.kernels.gemm.driver import compute_tile
from torch_fp8_ascend.kernels.gemm.tile_order import tile_origin
from torch_fp8_ascend.kernels.slots import EPILOGUE, SEEK_B


# fmt: off
@triton.jit
def _pairs_before(
    ids: tl.tensor, pairs: tl.tensor, expert: tl.tensor, pair: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """How many come before each (expert, pair) in the sorted order."""
    counts = tl.zeros((expert.shape[0], CHUNK), tl.int32)
    for first in range(0, pairs, CHUNK):
        other = first + tl.arange(0, CHUNK)[None, :]
        found = tl.load(ids + other, other < pairs, -1)
        limit = expert[:, None] + (other < pair[:, None]).to(tl.int32)
        counts += ((found >= 0) & (found < limit)).to(tl.int32)
    return tl.sum(counts, 1)


@triton.jit(do_not_specialize=["pairs"])
def sort_kernel(
    ids: tl.tensor, offs: tl.tensor, places: tl.tensor, pairs: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Each program finds the places of one expert's pairs."""
    pdl_wait_and_launch_next()
    expert, zero = tl.program_id(0), tl.zeros((1,), tl.int32)
    free = tl.sum(_pairs_before(ids, pairs, expert + zero, zero, CHUNK))
    for first in range(0, pairs, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        is_own = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(places + pair, free + tl.cumsum(is_own, 0) - 1, is_own > 0)
        free += tl.sum(is_own)
    tl.store(offs + expert, free)


@triton.jit(do_not_specialize=["tokens", "experts"])
def dispatch_kernel(
    x: tl.tensor, stride: tl.tensor, ids: tl.tensor, weights: tl.tensor, static: tl.tensor,
    offs: tl.tensor, places: tl.tensor, sorted_weights: tl.tensor,
    out: tl.tensor, scales: tl.tensor, spans: tl.tensor,
    tokens: tl.tensor, top_k: tl.tensor, experts: tl.tensor, K: tl.tensor,
    CHOICES: tl.constexpr, CHUNK: tl.constexpr, SORTED: tl.constexpr, BLOCK_K: tl.constexpr,
    SPAN: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """A program for each token. Unless the ids are SORTED, more programs find the offsets."""
    pdl_wait_and_launch_next()
    index, choice = tl.program_id(0), tl.arange(0, CHOICES)
    if index >= tokens:
        expert = (index - tokens) * CHOICES + choice
        stops = _pairs_before(ids, tokens * top_k, expert + 1, choice * 0, CHUNK)
        tl.store(offs + expert, stops, expert < experts)
        return
    pair = index * top_k + choice
    chosen = tl.load(ids + pair, choice < top_k, -1)
    is_here = (chosen >= 0) & (chosen < experts)
    if SORTED:
        place = tl.load(places + pair, is_here, 0)
    else:
        place = _pairs_before(ids, tokens * top_k, chosen.to(tl.int32), pair, CHUNK)
        tl.store(places + pair, place, is_here)
    tl.store(sorted_weights + place, tl.load(weights + pair, is_here).to(tl.float32), is_here)
    row = x + index.to(tl.int64) * stride
    place, is_here = place.to(tl.int64)[:, None], is_here[:, None]
    scale = row_scale(row, static, scales, K, BLOCK_K=BLOCK_K, SPAN=SPAN, LIMIT=LIMIT)
    for k0 in range(0, K, BLOCK_K):
        data, k, own, span = quantized_piece(row, scale, out, k0, K,
                                             BLOCK_K=BLOCK_K, SPAN=SPAN, LIMIT=LIMIT)
        tl.store(out + place * K + k, data, is_here & (k < K))
        if scales is not None:
            tl.store(scales + place * spans + span, own, is_here & (span < spans))


@triton.jit(do_not_specialize=["groups"])
def experts_mm_kernel(
    N: tl.tensor, K: tl.tensor, offs: tl.tensor, groups: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    step_b: tl.tensor, step_scale_b: tl.tensor, step_blocks_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr, GATED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One tile, which it finds among those of all the experts."""
    pdl_wait()
    lane, across = tl.arange(0, LANES), tl.cdiv(N, BLOCK_N)
    stops = tl.load(offs + lane, lane < groups, 0)
    starts = tl.load(offs + lane - 1, (lane > 0) & (lane < groups), 0)
    counts = tl.cdiv(stops - starts, BLOCK_M) * across
    tile = tl.program_id(0) - (tl.cumsum(counts, 0) - counts)
    found = tl.join(tl.join(lane, tile), tl.join(starts, stops))
    found = tl.sum(tl.where(((tile >= 0) & (tile < counts))[:, None, None], found, 0), 0)
    where, rows = tl.split(found)
    index, own = tl.split(where)
    start, stop = tl.split(rows)
    if stop > 0:  # the grid is as large as any routing needs
        m0, n0 = tile_origin(own, stop - start, N,
                             BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
        expert = index.to(tl.int64)
        w, stride_w = SEEK_B(b, stride_b, expert * step_b)
        scale_w = None if scale_b is None else scale_b + expert * step_scale_b
        blocks_w = None if blocks_b is None else blocks_b + expert * step_blocks_b
        compute_tile(
            m0 + start, n0, stop, N, 0, K, a, stride_a, scale_a, blocks_a,
            w, stride_w, scale_w, blocks_w, None, w if GATED else None, scale_w, blocks_w, None,
            row_stride_a, k_stride_a, row_stride_b, k_stride_b,
            scale_result, out, out2, stride_out, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=LIMIT, LONG_OFFSETS=LONG_OFFSETS, shift=N)


@triton.jit(do_not_specialize=["M"])
def activate_kernel(
    wide: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, M: tl.tensor,
    N: tl.tensor, BLOCK_M: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """The gated epilogue, on one block of gate and up that a plain GEMM has written."""
    pdl_wait_and_launch_next()
    n0 = tl.program_id(0) * 128
    m, n = tl.arange(0, BLOCK_M)[:, None], n0 + tl.arange(0, 128)[None, :]
    gate = tl.load(wide + m * (2 * N) + n, (m < M) & (n < N), 0.0).to(tl.float32)
    up = tl.load(wide + m * (2 * N) + N + n, (m < M) & (n < N), 0.0).to(tl.float32)
    EPILOGUE(gate, up, scale_result, out, out2, N, 0, n0, M, N,
             BLOCK_M=BLOCK_M, BLOCK_N=128, LIMIT=LIMIT)


@triton.jit(do_not_specialize=["experts"])
def combine_kernel(
    rows: tl.tensor, ids: tl.tensor, places: tl.tensor, out: tl.tensor, experts: tl.tensor,
    K: tl.tensor, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    """Adds in the order of the token's ids. With no branch, all its loads are in flight at once."""
    pdl_wait_and_launch_next()
    index = tl.program_id(0) // tl.cdiv(K, BLOCK_K)
    k = tl.program_id(0) % tl.cdiv(K, BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)
    total = tl.zeros((BLOCK_K,), tl.float32)
    for choice in tl.static_range(TOP_K):
        chosen = tl.load(ids + index * TOP_K + choice)
        row = rows + tl.load(places + index * TOP_K + choice).to(tl.int64) * K
        total += tl.load(row + k, (chosen >= 0) & (chosen < experts) & (k < K), 0.0).to(tl.float32)
    tl.store(out + index.to(tl.int64) * K + k, total.to(out.dtype.element_ty), k < K)
# fmt: on
