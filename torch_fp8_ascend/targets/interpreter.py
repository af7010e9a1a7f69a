"""Triton's interpreter on the CPU: for checking numbers, not for speed."""

import dataclasses

from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.targets.environment import is_interpreted
from torch_fp8_ascend.targets.target import Needs, Target, VectorUnit

# Each interpreted operation costs far more than the elements in it, so tiles are few and large.
_TILES = (Tile(16, 256, 256, cost=(1.0,)), Tile(128, 128, 256, cost=(1.5,)))


def _tiles(needs: Needs) -> list[Tile]:
    tiles = _TILES[:1] if needs.prologue_rows else _TILES
    if not needs.step:
        return list(tiles)
    return [dataclasses.replace(tile, n=128, k=needs.step) for tile in tiles]


TARGET = Target(
    "Triton interpreter",
    cores=4,
    tiles=_tiles,
    vector=VectorUnit(programs=4, block=4096, longest_row=4096, scan_block=4096),
    mixed_dot=True,
)


def prepare() -> None:
    """Check that Triton is interpreting, and correct its narrow floats."""
    if is_interpreted():
        import triton

        # Triton reads the variable as it defines each function, its own included.
        if not isinstance(triton.language.cdiv, triton.JITFunction):
            from torch_fp8_ascend.targets.exact_interpreter import make_exact

            make_exact()
            return
    raise RuntimeError(
        "'cpu' runs kernels in Triton's interpreter: set TRITON_INTERPRET=1 "
        "before Triton is first imported"
    )
