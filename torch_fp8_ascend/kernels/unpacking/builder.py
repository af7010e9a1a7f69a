"""Makes the launches of a GEMM whose operands are unpacked into 16 bits first."""

from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend.kernels.assembly import Function, assemble
from torch_fp8_ascend.kernels.config import GemmConfig, UnpackedTile
from torch_fp8_ascend.kernels.gemm.builder import Fusion, GemmBuilder
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.unpacking.passes import (
    any_raised_in_turn,
    redo_kernel,
    span_scales,
    unpack_kernel,
)
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe

_PASS_WIDTH = 256  # 512 bytes once unpacked


class UnpackingBuilder(GemmBuilder):
    """A pass over each FP8 operand, a 16-bit GEMM, and for block scales a way to redo it."""

    tile: UnpackedTile
    pass_programs: int  # for each program of the GEMM
    any_raised: Function = any_raised_in_turn

    def wide_builder(self, gemm: Gemm, config: GemmConfig) -> GemmBuilder:
        raise NotImplementedError

    def pass_parts(self, side: str) -> dict[str, Function]:
        """A pass reads either operand through A's slots."""
        parts, slots = self.parts(), ("LOAD", "DECODE", "BLOCK_SCALE")
        own = {f"{x}_A": parts[f"{x}_{side.upper()}"] for x in slots}
        return own | {"SPAN_SCALES": span_scales}

    def launches(
        self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None = None
    ) -> list[Launch]:
        assert fusion is None, "redoing the GEMM would repeat the epilogue"
        gemm, config = self.gemm, self.config
        given = self.arguments(inputs, self._stored(out), None)
        dtype = torch.bfloat16 if gemm.span else torch.float16  # scales need fp32's range
        dtype = gemm.a.dtype if gemm.a.dtype.itemsize == 2 else dtype
        sides = [x for x in self.tile.sides if given[x].itemsize == 1]
        passes = {x: self._unpack(x, given, dtype) for x in sides}
        wide: Any = {x: Tensors(y.scratch[0], given[f"scale_{x}"], None) for x, y in passes.items()}
        product = self.wide_builder(
            replace(gemm, **{x: _unpacked(getattr(gemm, x), dtype) for x in self.tile.sides}),
            replace(config, a_k_major=config.a_k_major or "a" in passes, b_k_major=True),
        )
        launches = [*passes.values(), *product.launches(replace(inputs, **wide), out)]
        if not gemm.span:
            return launches
        exact = GemmBuilder(gemm, replace(config, tile=self.tile.exact, split_k=1))
        flags = {f"flags_{x}": passes.get(x, passes[sides[0]]).scratch[1] for x in "ab"}
        kernel = assemble(redo_kernel, ANY_RAISED=self.any_raised, **exact.parts())
        constants = exact.constants() | {"FLAGS": len(flags["flags_b"])}
        grid = config.max_programs, 1, 1
        return [*launches, Launch(kernel, grid, **flags, **given, **constants)]

    def _unpack(self, side: str, given: dict[str, Any], dtype: torch.dtype) -> Launch:
        gemm, data = self.gemm, given[side]
        programs = self.pass_programs * self.config.max_programs
        scratch = [data.new_empty(data.shape, dtype=dtype)]
        scratch += [data.new_empty(programs, dtype=torch.int32)] if gemm.span else []
        return Launch(
            assemble(unpack_kernel, **self.pass_parts(side)),
            (programs, 1, 1),
            scratch,
            x=data,
            **{x: given[f"{x}_{side}"] for x in ("stride", "blocks", "row_stride", "k_stride")},
            out=scratch[0],
            flags=scratch[1] if gemm.span else None,
            M=len(data),
            K=gemm.k,
            ROWS=self.tile.pass_rows,
            BLOCK_K=_PASS_WIDTH,
            SPAN=gemm.span or _PASS_WIDTH,
        )


def _unpacked(operand: Operand, dtype: torch.dtype) -> Any:
    return Operand(dtype, 1, Grid(Recipe.TENSORWISE) if operand.recipe.span else operand.grid)
