"""Chooses the tiles and blocks of a kernel from a chip's tables."""

from dataclasses import replace

from torch_fp8_ascend.backends.request import DECODE_ROWS, Request
from torch_fp8_ascend.backends.splitting import Splitting
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.config import GemmConfig, Multiply, RoutingConfig, RowConfig, Tile
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv

# Split-K costs a second launch, which a shorter K does not pay back.
_SHORTEST_SPLIT_K = 8192
_SHORTEST_PART, _SHORTEST_EMULATED_PART = 2048, 1024
_FEWEST_SPLITS = 4  # half of the cores already draw all that memory gives
_MAX_PARTIAL_MAXIMA = 1024  # every program of a tensorwise cast reads them all
_ROUTING_BLOCK = 2048  # encoding FP8 in software takes a dozen blocks of UB
_MOST_UNCOUNTED = 2**18  # ids times lanes: this many comparisons take about as long as a launch


def plan_gemm(target: Target, request: Request, for_tuning: bool = False) -> list[GemmConfig]:
    """Every way to run a GEMM of concrete sizes, cheapest first."""
    gemm, multiply = request.gemm, _multiply(target, request, for_tuning)
    tiles = [x for x in target.tiles(request, multiply) if request.covers_spans(x.n)]
    configs = [_config(target, x, multiply, request) for x in tiles]
    return sorted(configs, key=lambda x: target.cost(x, gemm, _tile_count(x.tile, gemm)))


def time_of(target: Target, config: GemmConfig, request: Request) -> float:
    """For weighing a fusion against the launch that it saves."""
    count = _tile_count(config.tile, request.gemm)
    return target.time(config, request.gemm, count) * (1 + request.gated)


def _multiply(target: Target, request: Request, for_tuning: bool) -> Multiply:
    gemm = request.gemm
    same = gemm.a.dtype == gemm.b.dtype
    if target.fp8 == "emulated":
        return "emulated"
    if target.fp8 != "dot" or gemm.a.dtype not in FP8_DTYPES or not (same or target.mixed_dot):
        return "upcast"
    # Ascend's dot_scaled reads scales in pairs of bytes, and B in A's format.
    suits = same and gemm.span == 32 and gemm.k % 64 == 0 and request.memory.scales_k_major
    suits = suits and request.cut != "k"
    if request.memory.b_k_major:  # it transposes B byte by byte, unless a later compiler does not
        suits = suits and for_tuning and not (request.is_layer or request.prologue_rows)
    return "dot_scaled" if target.scaled_dot and suits else "fp8"


def _config(target: Target, tile: Tile, multiply: Multiply, request: Request) -> GemmConfig:
    gemm, memory = request.gemm, request.memory
    split_k = 1 if request.is_layer else _split_k(tile, multiply, gemm, target.cores)
    if gemm.groups or request.is_layer or split_k > 1:
        tile = replace(tile, balanced=False)
    if tile.area > target.largest_split_tile:
        split_k = 1  # it stays unbalanced, or it would rank above the small tiles that are split
    programs, layouts = target.cores * len(tile.cost), (memory.a_k_major, memory.b_k_major)
    config = GemmConfig(tile, programs, multiply, *layouts, split_k, memory.long_offsets)
    return target.refine(config, request, _tile_count(tile, gemm))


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


def _split_k(tile: Tile, multiply: Multiply, gemm: Gemm, cores: int) -> int:
    """For a decode GEMM that has too few tiles to fill the chip."""
    if gemm.groups or gemm.m > DECODE_ROWS:
        return 1
    # Emulating FP8, or scaling each step, is slower than memory, so there every free slot helps.
    if gemm.span and gemm.k >= _SHORTEST_SPLIT_K:
        rule = Splitting(len(tile.cost), _SHORTEST_PART)
    elif multiply == "emulated":
        rule = Splitting(len(tile.cost), _SHORTEST_EMULATED_PART)
    elif gemm.k >= _SHORTEST_SPLIT_K:
        rule = Splitting(1, _SHORTEST_PART, _FEWEST_SPLITS)
    else:
        return 1
    return rule.parts(gemm.k, tile.count(gemm.m, gemm.n), cores)


def plan_rows(target: Target, k: int | None, tensorwise: bool, blocks: int = 3) -> RowConfig:
    """For a kernel that holds `blocks` blocks at once, over rows of `k` or of any length."""
    unit = target.vector
    share = 1 << (cdiv(blocks, unit.full_blocks or blocks) - 1).bit_length()
    width = None if k is None else max(32, 1 << (k - 1).bit_length())  # Ascend moves 32 bytes
    # A tensorwise cast gains nothing from holding a long row, and programs then fit more to a core.
    longest = (unit.block if tensorwise else unit.longest_row) // share
    whole_row = width is not None and width <= longest
    block_k = width if whole_row and width else min(longest, unit.longest_step)
    rows = max(1, unit.block // share // block_k)
    programs = min(unit.programs, _MAX_PARTIAL_MAXIMA) if tensorwise else unit.programs
    return RowConfig(rows, block_k, whole_row, programs, target.fp8 == "emulated", tensorwise)


def plan_blocks(target: Target, k: int, recipe: Recipe) -> RowConfig:
    """For a kernel that takes whole blocks of scales, in tiles of any part of a matrix."""
    unit, emulated = target.vector, target.fp8 == "emulated"
    if emulated:  # encoding takes a dozen blocks of UB
        rows, width = (8, 256) if recipe is Recipe.BLOCK_1X32 else (16, 128)
    elif recipe is Recipe.BLOCK_128X128:
        rows, width = 128 if unit.block >= 4096 else 16, 128
    else:
        width = min(unit.block // 8, 1 << (max(k, 128) - 1).bit_length())
        rows = unit.block // width
    return RowConfig(rows, width, True, unit.programs, emulated, slow_where=unit.slow_where)


def plan_fp32_gemm(target: Target, recipe: Recipe, k_major: bool, backward: bool) -> GemmConfig:
    """The weight's columns are K, or N in a backward pass. A step's lie under one scale."""
    (m, n, k), span = target.fp32_tile, recipe.span or 128
    tile = Tile(m, *((min(n, span), k) if backward else (n, min(k, span))), cost=(1.0,))
    return GemmConfig(tile, target.cores, "emulated", True, k_major)  # every chip can decode bytes


def plan_routing(target: Target, experts: int, pairs: int, k: int) -> RoutingConfig:
    lanes = max(32, 1 << (experts - 1).bit_length())
    width = min(_ROUTING_BLOCK, max(128, 1 << (k - 1).bit_length()))
    programs = min(target.vector.programs, 2 * target.cores)  # each reads every other's counts
    chunk = max(8, _ROUTING_BLOCK // lanes)  # Ascend moves 32 bytes
    return RoutingConfig(lanes, chunk, width, programs, pairs * lanes > _MOST_UNCOUNTED)
