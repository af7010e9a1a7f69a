"""Chooses the tile and the switches of a kernel for a chip."""

from dataclasses import dataclass

from torch_fp8_ascend.kernels.config import Access, GemmConfig, Multiply, RowConfig, Tile
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP4, FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv
from torch_fp8_ascend.targets.target import DECODE_ROWS, Needs, Target

DESCRIPTOR_ALIGNMENT = 16  # bytes, for an operand's address and its stride

# A 14-bit accumulator stops growing once it dwarfs its addends, so longer sums are always promoted.
_LONGEST_FAST_SUM = 32768

# A split costs a second launch, which a shorter sum does not pay back.
_SHORTEST_SPLIT_SUM = 8192
_SHORTEST_PART, _SHORTEST_DECODED_PART = 2048, 1024
_FEWEST_SPLITS, _MAX_SPLITS = 4, 8  # half of the cores already draw all that memory gives

_LONG_ROW_BLOCK = 8192
_MAX_PARTIAL_MAXIMA = 1024  # every program of a tensorwise cast reads them all


@dataclass(frozen=True)
class Memory:
    """How the two operands lie in memory."""

    a_k_contiguous: bool
    b_k_contiguous: bool
    aligned: bool
    a_computed: bool = False  # A is not in memory at all: the kernel computes it
    scales_k_contiguous: bool = False  # both operands' block scales are
    long_offsets: bool = False


def plan_gemm(target: Target, gemm: Gemm, memory: Memory, epilogue: bool = False) -> GemmConfig:
    """The cheapest of the candidates."""
    return candidates(target, gemm, memory, epilogue)[0]


def candidates(target: Target, gemm: Gemm, memory: Memory, epilogue: bool) -> list[GemmConfig]:
    """Every way to run a GEMM of concrete sizes, cheapest first."""
    needs = _needs(target, gemm, memory, epilogue)
    tiles = sorted(target.tiles(needs), key=lambda tile: _cost(tile, gemm, target.cores))
    return [_config(target, tile, needs, gemm, memory) for tile in tiles]


def plan_rows(target: Target, k: int | None, tensorwise: bool, blocks: int = 3) -> RowConfig:
    """For a kernel that holds `blocks` blocks at once, over rows of `k` or of any length."""
    unit = target.vector
    share = 1 << (cdiv(blocks, unit.full_blocks or blocks) - 1).bit_length()
    width = None if k is None else max(32, 1 << (k - 1).bit_length())  # Ascend moves 32 bytes
    # A tensorwise cast gains nothing from holding a long row, and programs then fit more to a core.
    longest = (unit.block if tensorwise else unit.longest_row) // share
    whole_row = width is not None and width <= longest
    block_k = width if whole_row and width else min(longest, _LONG_ROW_BLOCK)
    rows = max(1, unit.block // share // block_k)
    programs = min(unit.programs, _MAX_PARTIAL_MAXIMA) if tensorwise else unit.programs
    # A row held whole needs its registers; a loop needs threads to keep loads in flight.
    per_warp = 2048 if whole_row and not tensorwise else 512
    num_warps = max(4, rows * block_k // per_warp)
    return RowConfig(rows, block_k, whole_row, programs, num_warps, *_conversion(target))


def plan_blocks(target: Target, k: int, recipe: Recipe) -> RowConfig:
    """For a kernel that takes whole blocks of scales, in tiles of any part of a matrix."""
    unit = target.vector
    if target.fp8 == "bytes":  # encoding takes a dozen blocks of UB
        rows, width = (8, 256) if recipe is Recipe.BLOCK_1X32 else (16, 128)
    elif recipe is Recipe.BLOCK_128X128:
        rows, width = 128 if unit.block >= 4096 else 16, 128
    else:
        width = min(unit.block // 8, 1 << (max(k, 128) - 1).bit_length())
        rows = unit.block // width
    num_warps = max(4, rows * width // 2048)
    return RowConfig(rows, width, False, unit.programs, num_warps, *_conversion(target))


def _conversion(target: Target) -> tuple[bool, bool]:
    return target.vector.divide_by_fma, target.fp8 == "bytes"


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


def _cost(tile: Tile, gemm: Gemm, cores: int) -> float:
    """The time that the busiest core takes."""
    full_rounds, rest = divmod(cdiv(_tile_count(tile, gemm), cores), len(tile.cost))
    return full_rounds * tile.cost[-1] + (tile.cost[rest - 1] if rest else 0.0)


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

    multiply: Multiply = "dot_scaled" if needs.dot_scaled else "widened" if needs.widen else "fp8"
    return GemmConfig(
        tile,
        max_programs=target.cores * len(tile.cost),
        access_a=access(memory.a_k_contiguous),
        access_b=access(memory.b_k_contiguous),
        multiply="bytes" if needs.as_bytes else multiply,
        promote_every=target.promote_every if needs.promote else None,
        splits=_splits(tile, needs, gemm, target.cores),
        k_parts=needs.k_parts,
        long_offsets=memory.long_offsets,
    )
