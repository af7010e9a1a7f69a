"""Hopper's facts, and what it adds to the planner's choices."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend.backends.hopper import cublas, launcher
from torch_fp8_ascend.backends.hopper.tiles import HopperConfig, HopperTile, promotes, tiles
from torch_fp8_ascend.backends.request import DECODE_ROWS, FusedWork, Request
from torch_fp8_ascend.backends.target import Divisor, Target, VectorUnit
from torch_fp8_ascend.kernels.config import RoutingConfig, RowConfig, UnpackedTile
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.describe import Gemm

_L2_BYTES, _DRIFT = 50e6, 1.25
# In the tiles' unit: a microsecond is 1,024 of it, and memory moves this many bytes in one of it.
_LAUNCH, _BYTES = 2 * 1024, 3e6 / 1024
# By the accumulators that each thread holds. Heavier epilogues spill up to 4.5 KB of a thread's
# registers, and SiLU's backward pass then takes six times as long as it does unfused.
_EPILOGUE_WEIGHTS = {64: 32, 128: 12}
_WEIGHED_FUNCTIONS = 6  # a longer chain reuses their registers


class Hopper(Target):
    def refine(self, config: Any, request: Request, tile_count: int) -> HopperConfig:
        tile, gemm = config.tile, request.gemm
        # Shared memory has room for a 16-bit tile to be stored, and for no more beside the operand
        # buffers that a flattened loop keeps. A group's tiles end where only the device knows.
        is_narrow = gemm.out_dtype.itemsize <= 2 and not request.epilogue
        stores = gemm.out_dtype.itemsize == 2 and request.memory.out_aligned and not gemm.groups
        tile = replace(
            tile, flatten=tile.flatten and is_narrow, tma_store=tile.tma_store and stores
        )
        tile = replace(tile, tails=()) if gemm.groups else tile
        fields = vars(config) | {"tile": tile, "promote": promotes(request, config.multiply)}
        if tile.splitting or tile.unpacks:
            fields["split_k"] = self._split_k(tile, request, tile_count)
        # A kernel that starts early takes whichever slots are free, which beside several programs
        # on a core leaves its own unevenly spread. Adding up a split takes too little to mind.
        leaves_room = tile_count <= self.cores or fields["split_k"] > 1
        launches_next = tile.m <= DECODE_ROWS and leaves_room
        whole = HopperConfig(**fields, pdl=not gemm.groups, launches_next=launches_next)
        cut = (replace(whole, tail=x, tail_tiles=self._worth_cutting(tile, x)) for x in tile.tails)
        return min(cut, key=lambda x: self.cost(x, gemm, tile_count), default=whole)

    def cost(self, config: Any, gemm: Gemm, tile_count: int) -> float:
        tile, tail, rest = config.tile, config.tail, tile_count % config.max_programs
        splits = config.split_k if tile.splitting else 1
        time = tile.time(tile_count * splits, self.cores) / splits
        if tail and tile_count > config.max_programs and rest <= config.tail_tiles:
            time = tile.time(tile_count - rest, self.cores)
            time += tail.time(rest * tile.area // tail.area, self.cores)
        if not gemm.groups:  # no split beats memory. The share breaks ties.
            time = max(time, gemm.n / _BYTES) + 0.03 * time
        if splits > 1:  # each writes its partial result
            time += (splits - 1) * _LAUNCH / 4 / gemm.k
        # Small tiles that are short, or half empty, drift apart along K. Past L2's size, each
        # then reads B from memory for itself.
        is_uneven = tile.m < 128 or -gemm.m % tile.m >= tile.m // 2
        drifts = gemm.m > 128 and tile.n < 256 and is_uneven and gemm.n * gemm.k > _L2_BYTES
        return time * (_DRIFT if drifts else 1) + _cost_of_passes(tile, gemm)

    def time(self, config: Any, gemm: Gemm, tile_count: int) -> float:
        """However many cores wait for them, the weights take as long to arrive."""
        weights = gemm.n * gemm.k * (min(gemm.m, gemm.groups.count) if gemm.groups else 1)
        splits = 1 if config.tile.splitting else config.split_k  # or else `cost` counts them
        return max(self.cost(config, gemm, tile_count * splits) * gemm.k / splits, weights / _BYTES)

    def _split_k(self, tile: HopperTile, request: Request, tile_count: int) -> int:
        gemm, rule = request.gemm, tile.splitting
        if not rule or gemm.m > tile.m or gemm.groups or request.is_layer:
            return 1
        return rule.parts(gemm.k, tile_count, self.cores)

    def _worth_cutting(self, tile: HopperTile, tail: HopperTile) -> int:
        parts, most = tile.area // tail.area, 0
        for waves in range(1, parts * len(tile.cost)):
            count = waves * self.cores // parts
            if tail.time(count * parts, self.cores) >= tile.time(count, self.cores):
                break
            most = count
        return most

    def admits(self, tile: Any, work: FusedWork) -> bool:
        """The weight is the bytes moved for an element, and as much again for each function."""
        functions = sum(n for op, n in work.ops.items() if op not in work.SIMPLE_OPS)
        weight = sum(x.itemsize for x in work.tiles) * (1 + min(functions, _WEIGHED_FUNCTIONS))
        limit = _EPILOGUE_WEIGHTS.get(tile.area // (32 * tile.num_warps), weight)
        # A large tile of 64-bit elements overflows shared memory as it changes layout.
        return weight <= limit and all(x.itemsize < 8 for x in work.tiles + work.vectors)

    def builder(self, gemm: Gemm, config: Any) -> Any:
        from torch_fp8_ascend.backends.hopper import builder  # imports Triton

        kind = builder.HopperUnpackingBuilder if config.tile.unpacks else builder.HopperBuilder
        return kind(gemm, config)

    def experts_builder(self) -> Any:
        from torch_fp8_ascend.backends.hopper.experts_builder import HopperExpertsBuilder

        return HopperExpertsBuilder

    def division(self, divisor: Divisor) -> Any:
        from torch_fp8_ascend.backends.hopper.division import BY_DIVISOR

        return BY_DIVISOR[divisor]

    def options(self, config: Any) -> dict[str, Any]:
        if config is None or isinstance(config, RoutingConfig):
            return {"num_stages": 2, "num_warps": 4}
        if isinstance(config, RowConfig):
            # A row held whole needs its registers; a loop needs threads to keep loads in flight.
            per_warp = 2048 if config.whole_row and not config.tensorwise else 512
            return {"num_stages": 2, "num_warps": max(4, config.rows * config.k // per_warp)}
        return {"num_stages": config.tile.num_stages, "num_warps": config.tile.num_warps}

    def template_options(self, config: Any, k: int | None) -> dict[str, Any]:
        options = self.options(config) | {"launch_pdl": getattr(config, "pdl", True)}
        # With one step along K, Triton pipelines the loop over tiles instead, epilogue and all.
        # The tile's own depth would then overflow shared memory.
        steps = [] if isinstance(config, RowConfig) else [config.tile, config.tail or config.tile]
        return options | ({"num_stages": 2} if any(k and k <= x.k for x in steps) else {})

    def template_entry(self, config: Any) -> Any:
        from torch_fp8_ascend.backends.hopper.ptx import pdl_entry

        return pdl_entry(isinstance(config, RowConfig) or config.launches_next)

    def allocator(self, buffer: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        return launcher.allocator(buffer) if buffer.is_cuda else super().allocator(buffer)

    def replay(self, launch: Launch, sources: Mapping[str, int]) -> Callable[..., None]:
        if isinstance(launch, cublas.StockLaunch):
            return launch.replay(sources)
        return launcher.replay(launch, sources)


def _cost_of_passes(tile: HopperTile, gemm: Gemm) -> float:
    """Unpacking moves three bytes for each element. Each pass is a launch, and so is the redo."""
    if isinstance(tile, UnpackedTile):
        rows = gemm.m + gemm.n * ("b" in tile.sides)
        return 3 * rows / _BYTES + (len(tile.sides) + 1) * _LAUNCH / gemm.k
    return _LAUNCH / gemm.k if tile.eager_only else 0.0


def hopper(multiprocessors: int) -> Hopper:
    vector = VectorUnit(programs=2**20, block=4096, longest_row=32768, scan_block=16384)
    # A plain chain is 7 operations. A kernel of its own adds about a microsecond, as its launch
    # overlaps the GEMM's. At K = 4,096, even one row loses more than that inside the GEMM.
    limit = 10_000
    return Hopper(
        *("Hopper", multiprocessors, tiles, vector),
        mixed_dot=True,
        vendor=cublas,
        guards_alignment=True,
        inline_quantize_limit=limit,
        fp32_tile=(64, 64, 16),  # an fp32 product holds its operands in registers
        grouped_templates=False,  # the eager kernel's descriptors are made on the host
        activates_apart=True,
        launch_cost=_LAUNCH,
    )
