"""Sorts tokens by expert, and adds each token's results up again. No step is atomic.

A pair is a token and one of its experts, and its place is its row in the sorted order. Each program
takes a share of the tokens. Ascend loads gathered rows one by one, so rows move here, once, and the
GEMMs read whole tiles. Ids and counts are floats: a 910B's vector unit compares nothing else, and
the compiler aborts on integers that a loop carries and an address uses.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.quantize.formula import (
    magnitude_bits,
    quantize_spans,
    scale_for,
    to_fp8,
)


# fmt: off
@triton.jit
def _share(tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    each = tl.cdiv(tokens, tl.num_programs(0))
    start = tl.minimum(tl.program_id(0) * each, tokens)
    return start, tl.minimum(start + each, tokens)


@triton.jit
def _count_below(
    ids: tl.tensor, start: tl.tensor, stop: tl.tensor, limits: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """For each limit, how many of these ids are below it, and not negative."""
    counts = tl.zeros(limits.shape, tl.float32)
    for first in range(start, stop, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        found = tl.load(ids + pair, pair < stop, -1).to(tl.float32)
        found = tl.where(found < 0.0, float("inf"), found)
        counts += tl.sum(tl.where(found[:, None] < limits[None, :], 1.0, 0.0), 0)
    return counts


@triton.jit
def _sum_rows(
    table: tl.tensor, start: tl.tensor, stop: tl.tensor, LANES: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((LANES,), tl.float32)
    for first in range(start, stop, CHUNK):
        row = first + tl.arange(0, CHUNK)[:, None]
        found = tl.load(table + row * (2 * LANES) + tl.arange(0, LANES)[None, :], row < stop, 0.0)
        total += tl.sum(found, 0)
    return total


@triton.jit(do_not_specialize=["tokens"])
def count_kernel(
    ids: tl.tensor, counts: tl.tensor, tokens: tl.tensor, top_k: tl.tensor,
    LANES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:
    """For each share and each expert: the pairs before that expert, and those up to its last."""
    start, stop = _share(tokens)
    lane = tl.arange(0, LANES)
    for own in tl.static_range(2):
        found = _count_below(ids, start * top_k, stop * top_k, (lane + own).to(tl.float32), CHUNK)
        tl.store(counts + (2 * tl.program_id(0) + own) * LANES + lane, found)


@triton.jit(do_not_specialize=["tokens", "experts"])
def dispatch_kernel(
    x: tl.tensor, stride: tl.tensor, ids: tl.tensor, weights: tl.tensor, static: tl.tensor,
    counts: tl.tensor, offs: tl.tensor, places: tl.tensor, sorted_weights: tl.tensor,
    out: tl.tensor, scales: tl.tensor, spans: tl.tensor,
    tokens: tl.tensor, top_k: tl.tensor, experts: tl.tensor, K: tl.tensor,
    LANES: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Quantises each token once, and writes it to its places. With no `counts`, it counts too."""
    start, stop = _share(tokens)
    lane, one = tl.arange(0, LANES), tl.arange(0, 1)[None, :]
    expert = lane.to(tl.float32)
    if counts is None:
        earlier = _count_below(ids, 0, start * top_k, expert + 1.0, CHUNK)
        free = earlier + _count_below(ids, start * top_k, tokens * top_k, expert, CHUNK)
    else:
        earlier = _sum_rows(counts + LANES, 0, tl.program_id(0), LANES, CHUNK)
        free = earlier + _sum_rows(counts, tl.program_id(0), tl.num_programs(0), LANES, CHUNK)
    for index in range(start, stop):
        row, first_free = x + tl.cast(index, tl.int64) * stride, free
        scale = row_scale(row, static, scales, K, BLOCK_K=BLOCK_K, SPAN=SPAN, LIMIT=LIMIT)
        for k0 in range(0, K, BLOCK_K):
            free = first_free
            data, k, own, span = quantized_piece(row, scale, out, k0, K,
                                                 BLOCK_K=BLOCK_K, SPAN=SPAN, LIMIT=LIMIT)
            for pair in range(index * top_k, (index + 1) * top_k):
                chosen = tl.load(ids + pair)
                if (chosen >= 0) & (chosen < experts):
                    is_chosen = tl.where(expert == chosen.to(tl.int32).to(tl.float32), 1.0, 0.0)
                    place = tl.sum(is_chosen * free).to(tl.int32)
                    free += is_chosen
                    tl.store(out + place.to(tl.int64) * K + k, data, k < K)
                    if scales is not None:
                        tl.store(scales + (place.to(tl.int64) * spans + span), own, span < spans)
                    if k0 == 0:
                        tl.store(places + (pair + one), place + one)
                        weight = tl.load(weights + (pair + one)).to(tl.float32)
                        tl.store(sorted_weights + (place + one), weight)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # after the last share, no place is left
        tl.store(offs + lane, free.to(tl.int32), lane < experts)


@triton.jit
def quantized_piece(
    row: tl.tensor, scale: tl.tensor, out: tl.tensor, k0: tl.tensor, K: tl.tensor,
    BLOCK_K: tl.constexpr, SPAN: tl.constexpr, LIMIT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A row's data from `k0` on and its columns, and then its scales and theirs."""
    k = k0 + tl.arange(0, BLOCK_K)[None, :]
    data = tl.load(row + k, k < K, 0.0)
    if SPAN:
        data, own = quantize_spans(data.to(tl.float32), out, SPAN=SPAN, LIMIT=LIMIT)
        span = k0 // SPAN + tl.arange(0, BLOCK_K // SPAN)[None, :]
    else:
        own, span = scale, tl.arange(0, 1)[None, :]
        if LIMIT is not None:
            data = to_fp8(data.to(tl.float32), scale, out, LIMIT=LIMIT)
    return data, k, own, span


@triton.jit
def row_scale(
    row: tl.tensor, static: tl.tensor, scales: tl.tensor, K: tl.tensor,
    BLOCK_K: tl.constexpr, SPAN: tl.constexpr, LIMIT: tl.constexpr,
) -> tl.tensor:
    """As a [1, 1] block, where one scale covers the row."""
    scale = tl.zeros((1, 1), tl.float32)
    if static is not None:
        scale += tl.load(static)
    if (scales is not None) and (SPAN == 0):
        largest = tl.zeros((1, BLOCK_K), tl.int32)
        for k0 in range(0, K, BLOCK_K):
            k = k0 + tl.arange(0, BLOCK_K)[None, :]
            values = tl.load(row + k, k < K, 0.0).to(tl.float32)
            largest = tl.maximum(largest, magnitude_bits(values))
        scale = scale_for(tl.max(largest, 1, keep_dims=True), LIMIT=LIMIT)
    return scale


@triton.jit(do_not_specialize=["tokens", "experts"])
def combine_kernel(
    rows: tl.tensor, ids: tl.tensor, places: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, top_k: tl.tensor, experts: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr,
) -> None:
    """Adds in fp32, in the order of the token's ids, so that results repeat."""
    across = tl.cdiv(K, BLOCK_K)
    for block in range(tl.program_id(0), tokens * across, tl.num_programs(0)):
        index, k = block // across, block % across * BLOCK_K + tl.arange(0, BLOCK_K)
        total = tl.zeros((BLOCK_K,), tl.float32)
        for pair in range(index * top_k, (index + 1) * top_k):
            chosen = tl.load(ids + pair)
            if (chosen >= 0) & (chosen < experts):
                row = rows + tl.load(places + pair).to(tl.int64) * K
                total += tl.load(row + k, k < K, 0.0).to(tl.float32)
        tl.store(out + tl.cast(index, tl.int64) * K + k, total.to(out.dtype.element_ty), k < K)
# fmt: on
