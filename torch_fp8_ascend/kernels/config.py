"""What a planner may choose about a kernel. Importing this does not import Triton."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch_fp8_ascend.scaling.sizes import cdiv

# What the matrix unit is given: FP8 with its MX scales, FP8, operands upcast to 16 bits by the
# chip's casts, or operands decoded from bytes by a kernel that names no FP8 type.
Multiply = Literal["dot_scaled", "fp8", "upcast", "emulated"]


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    # The relative time that a core takes over 1, 2, ... tiles at once. Its length is the number
    # of programs that fit on a core.
    cost: tuple[float, ...]
    num_stages: int = 2
    group_m: int = 8
    balanced: bool = False  # with fewer tiles than cores, narrow them by a mask, by up to half
    # The on-chip bytes that it leaves for each of its elements, for a fused epilogue's tensors.
    epilogue_room: int = 0
    codes_in_fours: bool = False  # it needs `Memory.scales_in_fours`
    suffix: ClassVar[str] = ""  # tells its path's name from that of another form of the same size
    eager_only: ClassVar[bool] = False  # earlier launches make its inputs, as no template can
    unpacks: ClassVar[bool] = False
    folds: ClassVar[bool] = False  # it can overflow early, so a mixture needs a `redo`

    @property
    def area(self) -> int:
        return self.m * self.n

    def count(self, m: int, n: int) -> int:
        return cdiv(m, self.m) * cdiv(n, self.n)

    def most_programs(self, m: int, n: int) -> int:
        return max(self.count(m, n), cdiv(m, self.m) * (2 * n // self.n) * self.balanced)

    def time(self, count: int, cores: int) -> float:
        """How long the busiest core takes over its share of so many tiles."""
        full_waves, rest = divmod(cdiv(count, cores), len(self.cost))
        return full_waves * self.cost[-1] + (self.cost[rest - 1] if rest else 0.0)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True, kw_only=True)
class UnpackedTile(Tile):
    """Of a 16-bit GEMM, on operands that a pass has unpacked into scratch memory."""

    eager_only = unpacks = True
    suffix = ", unpacked"
    exact: Tile  # redoes the GEMM where a block scale was too extreme to fold
    pass_rows: int  # that the pass takes at a time
    sides: ClassVar[str] = "ab"  # the operands that it unpacks


@dataclass(frozen=True)
class GemmConfig:
    tile: Tile
    max_programs: int
    multiply: Multiply
    a_k_major: bool
    b_k_major: bool
    split_k: int = 1  # the programs that share each tile
    long_offsets: bool = False

    @property
    def emulated(self) -> bool:
        return self.multiply == "emulated"


@dataclass(frozen=True)
class RowConfig:
    """How a kernel with no matrix product walks a (rows, K) matrix."""

    rows: int
    k: int
    whole_row: bool  # all that one scale covers of a row fits in a block, so it is loaded once
    max_programs: int
    emulated: bool  # it converts FP8 in software
    tensorwise: bool = False
    slow_where: bool = False

    def programs(self, rows: int) -> int:
        return min(self.max_programs, cdiv(rows, self.rows))

    def __str__(self) -> str:
        return f"{self.rows}x{self.k}"


@dataclass(frozen=True)
class RoutingConfig:
    """How the kernels that move tokens to their experts and back share out the work."""

    lanes: int  # one for each expert, up to a power of two
    chunk: int  # the ids that are compared with every lane at once
    k: int
    max_programs: int
    counted: bool  # a launch of its own counts the ids, which each program would do otherwise


@dataclass(frozen=True)
class ExpertsConfig:
    routing: RoutingConfig
    gated: GemmConfig
    between: RowConfig | None  # converts the gated GEMM's result, where its epilogue cannot
    down: GemmConfig
    activates_apart: bool = False  # the first GEMM is a plain one, and a launch joins its halves
    redo: tuple[GemmConfig, GemmConfig] | None = None  # the two GEMMs, with no tile that folds

    def __str__(self) -> str:
        return f"{self.gated.tile} and {self.down.tile}{', folded' * bool(self.redo)}"
