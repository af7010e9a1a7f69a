"""Chooses the tile and the switches of a GEMM for a chip."""

from dataclasses import dataclass, replace

from torch_fp8_ascend.kernels.config import Access, GemmConfig, Multiply, Overlap, Tile
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP4, FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, round_up
from torch_fp8_ascend.targets.target import DECODE_ROWS, Needs, Target

DESCRIPTOR_ALIGNMENT = 16  # bytes, for an operand's address and its stride

# A 14-bit accumulator stops growing once it dwarfs its addends, so longer sums are always promoted.
_LONGEST_FAST_SUM = 32768

# A split costs a second launch, which a shorter sum does not pay back.
_SHORTEST_SPLIT_SUM = 8192
_SHORTEST_PART, _SHORTEST_DECODED_PART = 2048, 1024
_FEWEST_SPLITS, _MAX_SPLITS = 4, 8  # half of the cores already draw all that memory gives

_DRIFT = 1.25


@dataclass(frozen=True)
class Memory:
    """How the two operands lie in memory."""

    a_k_contiguous: bool
    b_k_contiguous: bool
    aligned: bool
    a_computed: bool = False  # A is not in memory at all: the kernel computes it
    scales_k_contiguous: bool = False  # both operands' block scales are
    long_offsets: bool = False
    out_aligned: bool = False  # a descriptor can write the result


def candidates(target: Target, gemm: Gemm, memory: Memory, epilogue: bool) -> list[GemmConfig]:
    """Every way to run a GEMM of concrete sizes, cheapest first."""
    needs = _needs(target, gemm, memory, epilogue)
    configs = [_config(target, tile, needs, gemm, memory) for tile in target.tiles(needs)]
    return sorted(configs, key=lambda config: _cost(config, gemm, target))


def prologue_rows(m: int) -> int:
    return 1 if m == 1 else DECODE_ROWS


def _needs(target: Target, gemm: Gemm, memory: Memory, epilogue: bool) -> Needs:
    may_be_imprecise = gemm.fast_accum and gemm.k <= _LONGEST_FAST_SUM
    regular = memory.a_k_contiguous and memory.b_k_contiguous and memory.aligned
    same = gemm.a.dtype == gemm.b.dtype
    native = target.fp8 == "dot" and gemm.a.dtype in FP8_DTYPES and (same or target.mixed_dot)
    cut_along_k = gemm.groups is not None and gemm.groups.cut == "k"
    # Ascend's dot_scaled reads scales in pairs of bytes, and B in A's format.
    suits_dot_scaled = native and same and gemm.span == 32 and gemm.k % 64 == 0
    return Needs(
        widen=not native,
        promote=target.promote_every is not None and native and not may_be_imprecise,
        descriptors=target.descriptors and regular and not (cut_along_k or gemm.a.dtype == FP4),
        out_bytes=gemm.out_dtype.itemsize,
        epilogue=epilogue,
        prologue_rows=prologue_rows(gemm.m) if memory.a_computed else 0,
        span=gemm.span,
        scales_k_contiguous=memory.scales_k_contiguous,
        b_is_1x128=gemm.b.recipe is Recipe.BLOCK_1X128,
        dot_scaled=target.scaled_dot
        and suits_dot_scaled
        and memory.scales_k_contiguous
        and not cut_along_k,
        k_parts=_k_parts(target, gemm) if cut_along_k else 1,
        as_bytes=target.fp8 == "bytes",
    )


def _k_parts(target: Target, gemm: Gemm) -> int:
    if gemm.a.grid.layout == "swizzled":  # its blocks start with the group
        return 1
    return 3 if target.descriptors else 2 if gemm.span else 1


def _cost(config: GemmConfig, gemm: Gemm, target: Target) -> float:
    return _time(config, gemm, target.cores) * (_DRIFT if _drifts(config.tile, gemm, target) else 1)


def _drifts(tile: Tile, gemm: Gemm, target: Target) -> bool:
    """Small tiles that are short, or half empty, drift apart along K.

    Past L2's size, each then reads B from memory for itself.
    """
    is_uneven = tile.m < 128 or -gemm.m % tile.m >= tile.m // 2
    return gemm.m > 128 and tile.n < 256 and is_uneven and gemm.n * gemm.k > target.cache_bytes


def _time(config: GemmConfig, gemm: Gemm, cores: int) -> float:
    """The time that the busiest core takes."""
    tile, tail = config.tile, config.tail
    count = _tile_count(tile, gemm)
    rest = count % config.max_programs
    if tail and count > config.max_programs and rest <= config.tail_tiles:
        return tile.time(count - rest, cores) + tail.time(rest * tile.area // tail.area, cores)
    if tile.spread and count < cores:  # its cost is its bytes, and fewer columns take fewer
        across = min(cores, tile.most(gemm.m, gemm.n)) // cdiv(gemm.m, tile.m)
        width = round_up(cdiv(gemm.n, across), 16)
        return tile.cost[0] * (tile.m + width) / (tile.m + tile.n)
    return tile.time(count, cores)


def _tiles_worth_cutting(tile: Tile, tail: Tile, cores: int) -> int:
    parts, most = tile.area // tail.area, 0
    for rounds in range(1, parts * len(tile.cost)):
        count = rounds * cores // parts
        if tail.time(count * parts, cores) >= tile.time(count, cores):
            break
        most = count
    return most


def _tile_count(tile: Tile, gemm: Gemm) -> int:
    if gemm.groups is None:
        return tile.count(gemm.m, gemm.n)

    def ragged(size: int, step: int, count: int) -> int:
        """The offsets are on the device. A group's last tile is taken to be half full."""
        busy = min(count, size)
        return max(busy, cdiv(size, step) + busy // 2)

    count, cut = gemm.groups.count, gemm.groups.cut
    if cut == "m":
        return ragged(gemm.m, tile.m, count) * cdiv(gemm.n, tile.n)
    if cut == "n":
        return cdiv(gemm.m, tile.m) * ragged(gemm.n, tile.n, count)
    return count * tile.count(gemm.m, gemm.n)


def _splits(tile: Tile, needs: Needs, gemm: Gemm, cores: int) -> int:
    """Shares out each sum over K, where a decode GEMM has too few tiles to fill the chip."""
    if gemm.groups or gemm.m > DECODE_ROWS:
        return 1
    tiles = tile.count(gemm.m, gemm.n)
    # Decoding bytes, or scaling each step, is slower than memory, so there every free slot helps.
    free = cores * len(tile.cost) // tiles
    if needs.span and gemm.k >= _SHORTEST_SPLIT_SUM:
        return max(1, min(free, gemm.k // _SHORTEST_PART, _MAX_SPLITS))
    if needs.as_bytes:
        return max(1, min(free, gemm.k // _SHORTEST_DECODED_PART, _MAX_SPLITS))
    idle = cores // tiles
    if gemm.k < _SHORTEST_SPLIT_SUM or idle < _FEWEST_SPLITS:
        return 1
    return min(idle, gemm.k // _SHORTEST_PART, _MAX_SPLITS)


def _config(target: Target, tile: Tile, needs: Needs, gemm: Gemm, memory: Memory) -> GemmConfig:
    def access(k_contiguous: bool) -> Access:
        if needs.descriptors and not tile.pointers:
            return "descriptor"
        return "k_contiguous" if k_contiguous else "row_contiguous"

    if gemm.groups:  # where a group's tiles and scales end is known only on the device
        tile = replace(tile, tails=(), early_scales=False, stores_tiles=False)
    if not (memory.out_aligned and needs.out_bytes == 2):
        # Pointers to store through take the last registers that a tile in halves has for a tail.
        tile = replace(tile, stores_tiles=False, tails=tile.tails if tile.halves == 1 else ())
    splits = _splits(tile, needs, gemm, target.cores)
    if gemm.groups or splits > 1:
        tile = replace(tile, spread=False)
    if tile.area > target.largest_split_tile:
        splits = 1  # it stays unspread, or it would rank above the small tiles that are split
    multiply: Multiply = "dot_scaled" if needs.dot_scaled else "widened" if needs.widen else "fp8"
    # A large kernel that starts early takes its cores in the order that they free up.
    overlap: Overlap = "both" if tile.m <= DECODE_ROWS else "previous"
    config = GemmConfig(
        tile,
        max_programs=target.cores * len(tile.cost),
        access_a=access(memory.a_k_contiguous),
        access_b=access(memory.b_k_contiguous),
        multiply="bytes" if needs.as_bytes else multiply,
        promote_every=target.promote_every if needs.promote else None,
        splits=splits,
        k_parts=needs.k_parts,
        long_offsets=memory.long_offsets,
        overlap=overlap if target.overlaps_launches else None,
    )
    with_tails = (
        replace(config, tail=tail, tail_tiles=_tiles_worth_cutting(tile, tail, target.cores))
        for tail in tile.tails
    )
    return min(with_tails, key=lambda x: _time(x, gemm, target.cores), default=config)
