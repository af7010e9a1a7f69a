"""Block scales in each layout of the contract. Padding always holds NaN.

Each scale tensor carries `spread`: every element's true scale, as (rows, K), for the reference.
"""

import numpy as np
import torch

from tests.devices import DEVICE
from tests.inputs import E4M3, LAYOUTS

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
LABELS = {"tensorwise": 0, "rowwise": 1, "1x16": 2, "1x32": 3, "1x128": 4, "128x128": 5}
PAIRINGS = [(a, b) for a in ("1x128", "128x128") for b in ("1x128", "128x128")]


def ceil(size, block):
    return -(-size // block)


def operand(rows, k, dtype, layout="k_contiguous"):
    if dtype != FP4:
        return LAYOUTS[layout](rows, k, dtype)
    codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
    return (codes if layout == "k_contiguous" else codes.t().contiguous().t()).to(DEVICE).view(FP4)


def draw(recipe, rows, k):
    """A plain (row blocks, K blocks) grid on the CPU, narrow ones as bytes, and its spread."""
    height, width = map(int, recipe.split("x"))
    shape = ceil(rows, height), ceil(k, width)
    if width == 128:
        grid = torch.rand(shape) + 0.125
        true = grid.double()
    elif width == 32:
        grid = torch.randint(121, 131, shape, dtype=torch.uint8)
        true = 2.0 ** (grid.double() - 127)
    else:
        grid = (torch.rand(shape) * 4 + 0.01).to(E4M3).view(torch.uint8)
        true = grid.view(E4M3).double()
    return grid, true.numpy().repeat(height, 0).repeat(width, 1)[:rows, :k]


def pad(grid, row_multiple, column_multiple):
    rows, columns = grid.shape
    shape = (
        ceil(rows, row_multiple) * row_multiple,
        ceil(columns, column_multiple) * column_multiple,
    )
    padded = torch.full(shape, 255 if grid.dtype == torch.uint8 else np.nan, dtype=grid.dtype)
    padded[:rows, :columns] = grid
    return padded


def swizzle(grid):
    grid = pad(grid, 128, 4)
    tiles = grid.view(len(grid) // 128, 4, 32, grid.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def pairs(grid):
    return pad(grid, 1, 2).view(len(grid), ceil(grid.shape[1], 2), 2)


def lay_out(grid, recipe, side, version, partner, layout):
    """`layout` is "plain", "padded" (to 4 blocks), "pairs" or "swizzled"."""
    if layout == "swizzled":
        return swizzle(grid)
    if layout == "pairs":
        return pairs(grid).transpose(0, 1) if side == "b" else pairs(grid)
    if recipe == "128x128":
        grid = pad(grid, 1, 4) if layout == "padded" else grid
        return grid.t() if side == "b" or (version == 2 and partner != recipe) else grid
    return grid.t() if side == "b" and version == 1 else grid


def on_device(scale, recipe, spread, reverse_strides=False):
    if reverse_strides:
        order = list(reversed(range(scale.dim())))
        scale = scale.permute(order).contiguous().permute(order)
    scale = scale.to(DEVICE).view({"1x32": E8M0, "1x16": E4M3}.get(recipe, torch.float32))
    scale.spread = spread
    return scale


def arguments(version, a, b, scales, recipes, layout):
    """Up to the scales, of v1 or v2."""
    if version == 1:
        return a, b, *scales
    sides = [
        ([scale], [LABELS[recipe]], [1] if layout == "swizzled" else [])
        for scale, recipe in zip(scales, recipes, strict=True)
    ]
    return a, b, *sides[0], *sides[1]


def block_call(
    version, size, recipes, layout="plain", dtypes=(E4M3, E4M3), data="k_contiguous", reverse=False
):
    m, n, k = size
    scales = []
    for side, rows, recipe, partner in (("a", m, *recipes), ("b", n, *recipes[::-1])):
        grid, spread = draw(recipe, rows, k)
        laid_out = lay_out(grid, recipe, side, version, partner, layout)
        scales.append(on_device(laid_out, recipe, spread, reverse))
    a, w = operand(m, k, dtypes[0], data), operand(n, k, dtypes[1], data)
    return arguments(version, a, w.t(), scales, recipes, layout)


def grouped_call(version, cut, sizes, size, recipes, layout="plain", dtypes=(E4M3, E4M3)):
    """Up to `offs`. `sizes` are the groups' along `cut`; `size` is the whole (M, N, K)."""
    m, n, k = size
    ends = np.cumsum(sizes)
    data, scales = [], []
    for side, rows, dtype, recipe, partner in (
        ("a", m, dtypes[0], *recipes),
        ("b", n, dtypes[1], *recipes[::-1]),
    ):
        stacked = cut in (None, "n" if side == "a" else "m")
        count = len(sizes) if stacked else 1
        matrix = operand(count * rows, k, dtype)
        matrix = matrix.view(count, rows, matrix.shape[1]) if stacked else matrix
        data.append(matrix.mT if side == "b" else matrix)

        def one(rows=rows, k=k, how=(recipe, side, version, partner, layout)):
            if how[0] == "rowwise":
                grid = torch.rand(rows) + 0.125
                return grid, grid.double().numpy()[:, None].repeat(k, 1)
            grid, spread = draw(how[0], rows, k)
            return lay_out(grid, *how), spread

        if stacked:
            grids, spreads = zip(*(one() for _ in sizes), strict=True)
            grid, spread = torch.stack(grids), np.stack(spreads)
        elif layout == "swizzled" or (cut == "k" and recipe == "rowwise"):  # group by group
            along = "k" if cut == "k" else "rows"
            grids, spreads = zip(*(one(**{along: length}) for length in sizes), strict=True)
            grid, spread = torch.cat(grids), np.zeros((rows, k))
            joined = np.concatenate(spreads, int(cut == "k"))
            spread[: joined.shape[0], : joined.shape[1]] = joined
        else:
            grid, spread = one()
        scales.append(on_device(grid, recipe, spread))
    offs = None if cut is None else torch.tensor(ends, dtype=torch.int32).to(DEVICE)
    return *arguments(version, *data, scales, recipes, layout), offs
