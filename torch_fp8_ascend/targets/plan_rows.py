"""Chooses the blocks of a kernel with no matrix product for a chip."""

from torch_fp8_ascend.kernels.config import Overlap, RowConfig
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv
from torch_fp8_ascend.targets.target import Target

_MAX_PARTIAL_MAXIMA = 1024  # every program of a tensorwise cast reads them all


def plan_rows(target: Target, k: int | None, tensorwise: bool, blocks: int = 3) -> RowConfig:
    """For a kernel that holds `blocks` blocks at once, over rows of `k` or of any length."""
    unit = target.vector
    share = 1 << (cdiv(blocks, unit.full_blocks or blocks) - 1).bit_length()
    width = None if k is None else max(32, 1 << (k - 1).bit_length())  # Ascend moves 32 bytes
    # A tensorwise cast gains nothing from holding a long row, and programs then fit more to a core.
    longest = (unit.block if tensorwise else unit.longest_row) // share
    whole_row = width is not None and width <= longest
    block_k = width if whole_row and width else longest
    rows = max(1, unit.block // share // block_k)
    programs = min(unit.programs, _MAX_PARTIAL_MAXIMA) if tensorwise else unit.programs
    # A row held whole needs its registers; a loop needs threads to keep loads in flight.
    per_warp = 2048 if whole_row and not tensorwise else 512
    num_warps = max(4, rows * block_k // per_warp)
    return RowConfig(rows, block_k, whole_row, programs, num_warps, *_switches(target))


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
    return RowConfig(rows, width, False, unit.programs, num_warps, *_switches(target))


def _switches(target: Target) -> tuple[bool, bool, Overlap]:
    overlap: Overlap = "both" if target.overlaps_launches else None
    return target.vector.divide_by_fma, target.fp8 == "bytes", overlap
