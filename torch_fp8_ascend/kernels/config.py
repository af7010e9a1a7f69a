"""What a planner may choose about a kernel. Importing this does not import Triton."""

from dataclasses import dataclass
from typing import Literal

from torch_fp8_ascend.scaling.sizes import cdiv

# How the main loop reads an operand: through a tensor descriptor, or by pointers along the
# dimension that is contiguous in memory.
Access = Literal["descriptor", "k_contiguous", "row_contiguous"]

# What the matrix unit is given: FP8 with its MX scales, FP8, operands widened to 16 bits by the
# chip's casts, or operands decoded from bytes by a kernel that names no FP8 type.
Multiply = Literal["dot_scaled", "fp8", "widened", "bytes"]

# Whether a launch may start before the kernel ahead of it ends, and the next one before it does.
Overlap = Literal["previous", "both"] | None


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    # The relative time that a core takes over 1, 2, ... tiles at once. Its length is the number
    # of programs that fit on a core.
    cost: tuple[float, ...]
    num_stages: int = 2
    num_warps: int = 4
    group_m: int = 8
    swap: bool = False  # compute the transposed tile, for matrix units with a minimum height
    pointers: bool = False  # even where tensor descriptors could be used
    flatten: bool = False  # load the next tile's operands while this one is stored
    halves: int = 1  # 2 multiplies half of the rows at a time, to hold less in registers
    unroll: int = 1
    spread: bool = False  # with fewer tiles than cores, narrow them by a mask, by up to half
    deferred: bool = False  # promote a step's products only once the next loads are under way
    early_scales: bool = False  # load scales into registers before they are needed
    stores_tiles: bool = False  # through a descriptor, so that the next tile need not wait
    # What a last, short round of these tiles may be cut into. They run with this tile's warps,
    # and load through descriptors.
    tails: tuple["Tile", ...] = ()
    # Where a fused epilogue must fit in what the tile leaves: the bytes for each of its elements.
    epilogue_room: int | None = None
    # Where a heavy epilogue would spill registers: the most that `lowerings.epilogues` may count.
    epilogue_weight: int | None = None

    @property
    def area(self) -> int:
        return self.m * self.n

    @property
    def stored_block(self) -> tuple[int, int]:
        """What one store through a descriptor takes."""
        return self.m // self.halves, min(self.n, 128)

    def count(self, m: int, n: int) -> int:
        return cdiv(m, self.m) * cdiv(n, self.n)

    def most(self, m: int, n: int) -> int:
        """The programs that could have work."""
        return max(self.count(m, n), cdiv(m, self.m) * (2 * n // self.n) * self.spread)

    def time(self, count: int, cores: int) -> float:
        """How long the busiest core takes over its share of so many tiles."""
        full_rounds, rest = divmod(cdiv(count, cores), len(self.cost))
        return full_rounds * self.cost[-1] + (self.cost[rest - 1] if rest else 0.0)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class GemmConfig:
    tile: Tile
    max_programs: int
    access_a: Access
    access_b: Access
    multiply: Multiply
    promote_every: int | None  # products between moves of the sum into fp32; None for the default
    splits: int = 1  # programs that share each tile's sum over K
    # The loops that a group's share of K takes. A second starts the rest on a block of scales.
    # A third leaves the middle in whole steps, where only those load fast.
    k_parts: int = 1
    long_offsets: bool = False
    tail: Tile | None = None
    tail_tiles: int = 0  # the most tiles in a last round that is cut into those
    overlap: Overlap = None

    def load_width(self, tile: Tile) -> int:
        return self.promote_every if tile.deferred and self.promote_every else tile.k

    def constexprs(self) -> dict[str, object]:
        """The switches of the main loop, for the eager kernels and the template alike."""
        return {
            "BLOCK_M": self.tile.m,
            "BLOCK_N": self.tile.n,
            "BLOCK_K": self.tile.k,
            "GROUP_M": self.tile.group_m,
            "SWAP": self.tile.swap,
            "HALVES": self.tile.halves,
            "STAGES": self.tile.num_stages,  # given to the loop, it loads scales ahead as well
            "UNROLL": self.tile.unroll,
            "ACCESS_A": self.access_a,
            "ACCESS_B": self.access_b,
            "MULTIPLY": self.multiply,
            "PROMOTE_EVERY": self.promote_every,
            "DEFERRED": self.tile.deferred,
            "EARLY_SCALES": self.tile.early_scales,
            "OVERLAP": self.overlap,
        }

    def tail_constexprs(self) -> dict[str, object]:
        tail = self.tail or self.tile
        return {
            "TAIL_M": tail.m,
            "TAIL_N": tail.n,
            "TAIL_K": tail.k,
            "TAIL_STAGES": tail.num_stages,
            "TAIL_DEFERRED": tail.deferred,
            "TAIL_TILES": self.tail_tiles,
        }


@dataclass(frozen=True)
class RowConfig:
    """How a kernel with no matrix product walks a (rows, K) matrix."""

    rows: int
    k: int
    whole_row: bool  # a row fits in one block, so it is loaded once
    max_programs: int
    num_warps: int
    divide_by_fma: bool
    as_bytes: bool = False  # it converts FP8 in software
    overlap: Overlap = None

    def programs(self, rows: int) -> int:
        return min(self.max_programs, cdiv(rows, self.rows))

    def __str__(self) -> str:
        return f"{self.rows}x{self.k}"
