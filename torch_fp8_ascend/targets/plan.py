"""Chooses the tile and the switches of a GEMM for a chip."""

from dataclasses import dataclass

from torch_fp8_ascend.kernels.config import Access, GemmConfig, Tile
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.sizes import cdiv
from torch_fp8_ascend.targets.target import Needs, Target

DESCRIPTOR_ALIGNMENT = 16  # bytes, for an operand's address and its stride

# A 14-bit accumulator stops growing once it dwarfs its addends, so longer sums are always promoted.
_LONGEST_FAST_SUM = 32768


@dataclass
class Memory:
    """How the two operands lie in memory."""

    a_k_contiguous: bool
    b_k_contiguous: bool
    aligned: bool


def plan_gemm(target: Target, gemm: Gemm, memory: Memory, epilogue: bool = False) -> GemmConfig:
    """The cheapest way to run a GEMM of concrete sizes."""
    needs = _needs(target, gemm, memory, epilogue)
    tile = min(target.tiles(needs), key=lambda tile: _cost(tile, gemm, target.cores))
    return _config(target, tile, needs, memory)


def candidates(target: Target, gemm: Gemm, memory: Memory, epilogue: bool) -> list[GemmConfig]:
    """Every way to run it, for a caller that times them."""
    needs = _needs(target, gemm, memory, epilogue)
    return [_config(target, tile, needs, memory) for tile in target.tiles(needs)]


def _needs(target: Target, gemm: Gemm, memory: Memory, epilogue: bool) -> Needs:
    may_be_imprecise = gemm.fast_accum and gemm.k <= _LONGEST_FAST_SUM
    regular = memory.a_k_contiguous and memory.b_k_contiguous and memory.aligned
    return Needs(
        widen=gemm.a.dtype != gemm.b.dtype and not target.mixed_dot,
        promote=target.promote_every is not None and not may_be_imprecise,
        descriptors=target.descriptors and regular,
        out_bytes=gemm.out_dtype.itemsize,
        epilogue=epilogue,
    )


def _cost(tile: Tile, gemm: Gemm, cores: int) -> float:
    """The time that the busiest core takes."""
    full_rounds, rest = divmod(cdiv(tile.count(gemm.m, gemm.n), cores), len(tile.cost))
    return full_rounds * tile.cost[-1] + (tile.cost[rest - 1] if rest else 0.0)


def _config(target: Target, tile: Tile, needs: Needs, memory: Memory) -> GemmConfig:
    def access(k_contiguous: bool) -> Access:
        if needs.descriptors:
            return "descriptor"
        return "k_contiguous" if k_contiguous else "row_contiguous"

    return GemmConfig(
        tile,
        max_programs=target.cores * len(tile.cost),
        access_a=access(memory.a_k_contiguous),
        access_b=access(memory.b_k_contiguous),
        widen=needs.widen,
        promote_every=target.promote_every if needs.promote else None,
    )
