"""How many parts split-K cuts a GEMM into."""

from dataclasses import dataclass

_MOST_PARTS = 8


@dataclass(frozen=True)
class Splitting:
    """When split-K pays for a tile."""

    programs: int  # on each core, that it aims at
    shortest: int  # part of K, which must outlast the launch that adds the parts up
    fewest: int = 2  # programs that must be free for each tile

    def parts(self, k: int, tiles: int, cores: int) -> int:
        free = cores * self.programs // tiles
        return max(1, min(free, k // self.shortest, _MOST_PARTS)) if free >= self.fewest else 1
