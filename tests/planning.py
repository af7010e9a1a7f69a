"""Asks a chip's planner about a GEMM, and holds the device to one tile."""

import dataclasses

from tests.devices import set_target
from tests.inputs import BF16, E4M3
from torch_fp8_ascend.backends.planner import plan_gemm
from torch_fp8_ascend.backends.request import Memory, Request
from torch_fp8_ascend.runtime import launch_cache
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe


def plans(
    target,
    m,
    n=4096,
    k=4096,
    b=E4M3,
    out=BF16,
    fast=True,
    recipes=("rowwise",) * 2,
    for_tuning=False,
    **memory,
):
    """Cheapest first."""
    grid_a, grid_b = (Grid(Recipe(name)) for name in recipes)
    gemm = Gemm(m, n, k, Operand(E4M3, 1, grid_a), Operand(b, 0, grid_b), out, fast)
    request = Request(gemm, Memory(True, True, **{"aligned": True} | memory))
    return plan_gemm(target, request, for_tuning)


def plan(*args, **options):
    return plans(*args, **options)[0]


def tiles_by_m(target, **options):
    return " ".join(str(plan(target, m, **options).tile) for m in (1, 16, 64, 128, 512, 8192))


def tuning_names(configs):
    """What a tuning file says of a tile: height, width, depth, stages and programs on a core."""
    return {f"{x.m} {x.n} {x.k} {x.num_stages} {len(x.cost)}" for x in (y.tile for y in configs)}


def force(monkeypatch, target, tile, cores=2, **changes):
    """Gives an M and an N that make nine such tiles."""

    def only_this(request, multiply):  # as the table has it for this call
        offered = target.tiles(request, multiply)
        same = [
            x for x in offered if (str(x), x.cost, x.suffix) == (str(tile), tile.cost, tile.suffix)
        ]
        return [dataclasses.replace(x, group_m=2, **changes) for x in same] or offered

    set_target(monkeypatch, target, cores=cores, tiles=only_this)
    monkeypatch.setattr(launch_cache, "entries", {})
    return 2 * tile.m + 5, 2 * tile.n + 7


def first_config():
    """Of the first eager call since `force`."""
    return next(iter(launch_cache.entries.values())).path.config
