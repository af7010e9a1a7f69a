"""NVIDIA Hopper, the test track. Costs are microseconds per 1,024 of K, measured on an H100."""

import dataclasses
import functools

import torch

from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.targets.target import Needs, Target, VectorUnit

_small = functools.partial(Tile, early_scales=True)
_large = functools.partial(Tile, num_warps=8, group_m=16, flatten=True, stores_tiles=True)

# wgmma is 64 rows high, so a shorter tile swaps its operands and lets the weights fill it.
# At 16 rows pointers are as fast as descriptors, which cost a template some scratch memory.
_FAST = (
    _small(16, 64, 256, cost=(1.0, 1.6), num_stages=5, swap=True, pointers=True),
    _small(32, 64, 256, cost=(1.24, 1.85), num_stages=4, swap=True),
    _small(64, 32, 512, cost=(1.05,), num_stages=4),
    _small(64, 64, 256, cost=(1.25,), num_stages=6),
    _small(64, 128, 256, cost=(1.8,), num_stages=4),
    Tile(64, 128, 128, cost=(2.3, 3.4), num_stages=4),
    Tile(64, 128, 128, cost=(3.1, 4.0, 4.9), num_stages=3),
    _large(128, 128, 128, (3.1,), num_stages=5, tails=(Tile(128, 64, 256, (2.1,), num_stages=4),)),
    _large(
        *(128, 256, 128),
        cost=(5.5,),
        num_stages=3,
        tails=(Tile(128, 128, 128, (2.9,), num_stages=5), Tile(128, 64, 256, (2.3,), num_stages=4)),
    ),
)

# Promotion needs a second accumulator and stalls the matrix unit while it adds. Smaller tiles
# keep both in registers, and two programs on a core fill each other's stalls.
_deferred = functools.partial(Tile, group_m=16, deferred=True)
_small_deferred = functools.partial(_deferred, early_scales=True)
_HALF = Tile(64, 128, 128, cost=(3.3, 4.2), num_stages=4)
_PROMOTING = (
    _small_deferred(16, 64, 256, cost=(1.05, 1.7), num_stages=5, swap=True, pointers=True),
    _small_deferred(32, 64, 256, cost=(1.4, 2.05), num_stages=4, swap=True, pointers=True),
    _small_deferred(64, 64, 256, cost=(1.65,), num_stages=6, pointers=True),
    _small_deferred(64, 64, 128, cost=(1.7, 2.6), num_stages=6),
    _small_deferred(64, 128, 256, cost=(2.2,), num_stages=4),
    _deferred(64, 128, 128, cost=(2.5, 3.9), num_stages=4),
    _deferred(64, 128, 128, cost=(3.2, 4.4, 5.8), num_stages=3),
    _deferred(
        *(128, 128, 256),
        cost=(3.75,),
        num_stages=3,
        num_warps=8,
        tails=(_deferred(64, 128, 256, cost=(2.4,), num_stages=4),),
    ),
    Tile(128, 128, 128, cost=(6.0, 7.0), num_stages=3, halves=2, stores_tiles=True, tails=(_HALF,)),
)

# For scales that change along K. A step is one block, and scaling it is also its promotion.
_BLOCKS = (
    Tile(16, 64, 128, cost=(2.1, 2.7), num_stages=5, swap=True, unroll=2),
    Tile(64, 64, 128, cost=(2.3, 3.3), num_stages=6),
    Tile(64, 128, 128, cost=(2.9, 4.6), num_stages=4, group_m=16),
    Tile(128, 128, 128, cost=(5.9, 7.2), num_stages=3, halves=2),
)
# A column of scales that lie along K is a gather, which is slow to take through shared memory.
_GATHERED_BLOCKS = (
    *_BLOCKS[:2],
    dataclasses.replace(_BLOCKS[2], early_scales=True),
    dataclasses.replace(_BLOCKS[3], early_scales=True, stores_tiles=True, tails=(_HALF,)),
)
_PLAIN_BLOCKS = (
    Tile(16, 64, 128, cost=(1.0, 1.5), num_stages=4, swap=True, unroll=2),
    Tile(64, 128, 128, cost=(4.0, 6.5), num_stages=4),
)

# Unaligned or transposed operands pass through registers and need shared memory to spare.
_IRREGULAR = (Tile(64, 64, 128, cost=(1.0, 2.0), num_stages=3),)


# For bf16 by FP8. Swapped, the weights widen in registers on their way into the matrix unit.
_WIDENING = (
    Tile(16, 64, 256, cost=(1.0, 1.8), num_stages=4, swap=True),
    Tile(64, 128, 128, cost=(4.0,), num_stages=4, num_warps=8, swap=True),
    Tile(128, 128, 64, cost=(6.0,), num_stages=4, num_warps=8, swap=True),
)

# Decoding bytes keeps the integer units busy, so more programs share a core.
_DECODING = (Tile(16, 64, 256, cost=(1.0, 1.5, 2.1), num_stages=3, swap=True), *_WIDENING[1:])

# For a GEMM that quantises A itself. Long steps spread the cost of passing A through registers,
# but with more than one row, the blocks that it loads in fp32 would not fit in shared memory.
_ONE_ROW_PROLOGUE = (
    Tile(16, 64, 512, cost=(1.0,), num_stages=4, swap=True, pointers=True),
    Tile(16, 128, 256, cost=(1.4,), num_stages=4, num_warps=8, swap=True, pointers=True),
)
_PROLOGUE = (Tile(16, 64, 128, cost=(1.0, 1.5), num_stages=3, swap=True, pointers=True),)
# A plain chain is 7 operations. A kernel of its own adds about a microsecond, as its launch
# overlaps the GEMM's. At K = 4,096, even one row loses more than that inside the GEMM.
_INLINE_QUANTIZE_LIMIT = 10_000

# By the sums that each thread holds. Heavier epilogues spill up to 4.5 KB of a thread's registers,
# and SiLU's backward pass then takes six times as long as it does unfused.
_EPILOGUE_WEIGHTS = {64: 32, 128: 12}


@functools.cache
def _tiles(needs: Needs) -> tuple[Tile, ...]:
    return tuple(
        dataclasses.replace(x, epilogue_weight=_EPILOGUE_WEIGHTS.get(x.area // (32 * x.num_warps)))
        for x in _table(needs)
    )


def _table(needs: Needs) -> tuple[Tile, ...]:
    tiles: tuple[Tile, ...]
    if needs.dot_scaled:
        return _IRREGULAR
    if needs.step:
        tiles = _GATHERED_BLOCKS if needs.scales_k_contiguous else _BLOCKS
        tiles = tiles if needs.span == 128 and not needs.widen else _PLAIN_BLOCKS
        tiles = _PROLOGUE if needs.prologue_rows else tiles if needs.descriptors else _IRREGULAR
        return tuple(dataclasses.replace(x, k=needs.step) for x in tiles)
    if needs.prologue_rows:
        return _ONE_ROW_PROLOGUE if needs.prologue_rows == 1 and needs.descriptors else _PROLOGUE
    if not needs.descriptors:
        return _IRREGULAR
    if needs.widen:
        return _DECODING if needs.as_bytes else _WIDENING
    tiles = _PROMOTING if needs.promote else _FAST
    if needs.epilogue or needs.out_bytes > 2:
        # A flattened loop keeps its operand buffers through the store, which then has shared
        # memory for no more than a 16-bit tile.
        return tuple(dataclasses.replace(tile, flatten=False) for tile in tiles)
    return tiles


def hopper(multiprocessors: int) -> Target:
    # wgmma keeps about 14 bits of an FP8 sum. cuBLAS also moves it into fp32 every 128 products.
    return Target(
        "Hopper",
        multiprocessors,
        _tiles,
        VectorUnit(
            programs=2**20,
            block=4096,
            longest_row=16384,
            scan_block=16384,
            divide_by_fma=True,
        ),
        mixed_dot=True,
        descriptors=True,
        overlaps_launches=True,
        cache_bytes=50e6,
        promote_every=128,
        inline_quantize_limit=_INLINE_QUANTIZE_LIMIT,
    )


def detect(device: torch.device) -> Target | None:
    properties = torch.cuda.get_device_properties(device)
    return hopper(properties.multi_processor_count) if properties.major == 9 else None
