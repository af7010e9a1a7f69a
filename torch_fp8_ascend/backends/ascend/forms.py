"""Tiles that also choose a form of the kernel. A `suffix` is part of the tuning file's format."""

from torch_fp8_ascend.backends.ascend.costs import wide_cost
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.kernels.config import Tile, UnpackedTile


class BufferedTile(Tile):
    """The compiler may double every buffer between the cube and the vector cores."""

    suffix = ", no-limit buffers"


class UbSumTile(Tile):
    """The products of `dot_scaled` are added in UB, and not in L0C."""

    suffix = ", summed in UB"


class FoldedTile(Tile):
    """Its loop multiplies each block of the weight by its scale, in bf16."""

    folds, suffix = True, ", folded"


def unpacked_tiles(request: Request, m: int, n: int, exact: Tile, pass_rows: int) -> list[Tile]:
    if not request.may_unpack:
        return []
    return [UnpackedTile(m, n, 256, wide_cost(m, n), exact=exact, pass_rows=pass_rows)]
