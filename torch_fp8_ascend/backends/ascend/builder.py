"""Makes the launches of the forms of GEMM that only Ascend's tables offer."""

from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend.backends.ascend import dots
from torch_fp8_ascend.backends.ascend.forms import UbSumTile, UnpackedTile
from torch_fp8_ascend.backends.ascend.rescaling import by_e8m0_lean
from torch_fp8_ascend.backends.ascend.unpacking import redo_kernel, unpack_kernel
from torch_fp8_ascend.kernels.assembly import Function, assemble
from torch_fp8_ascend.kernels.gemm.builder import Fusion, GemmBuilder
from torch_fp8_ascend.kernels.gemm.dots import fp8_dot
from torch_fp8_ascend.kernels.gemm.operands import load_k_major
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.describe import Operand
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe

_PASS_WIDTH = 256  # 512 bytes once unpacked


class AscendBuilder(GemmBuilder):
    def parts(self, **own: Function) -> dict[str, Function]:
        parts, config = super().parts(**own), self.config
        parts |= {"PAD_HINT": dots.pad_hint()}
        # The hint is for a block that goes from memory straight to L1.
        if parts["DOT"] is fp8_dot and parts["LOAD_A"] is parts["LOAD_B"] is load_k_major:
            parts["DOT"] = dots.hinted_dot
        elif self.gemm.a.dtype.itemsize == 2 and config.a_k_major and self.gemm.groups:
            parts["DOT"] = dots.hinted_weight_only_dot
        if config.multiply == "fp8" and self.gemm.a.recipe.span == 32:
            parts["RESCALE"] = by_e8m0_lean
        return parts | ({"MX_DOT": dots.mx_dot_in_ub} if isinstance(config.tile, UbSumTile) else {})


class UnpackingBuilder(GemmBuilder):
    """A pass over each FP8 operand, a 16-bit GEMM, and for block scales a way to redo it."""

    tile: UnpackedTile

    def launches(
        self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None = None
    ) -> list[Launch]:
        assert fusion is None, "redoing the GEMM would repeat the epilogue"
        gemm, config, given = (
            self.gemm,
            self.config,
            self.arguments(inputs, self._stored(out), None),
        )
        dtype = torch.bfloat16 if gemm.span else torch.float16  # scales need fp32's range
        dtype = gemm.a.dtype if gemm.a.dtype.itemsize == 2 else dtype
        passes = {x: self._unpack(x, given, dtype) for x in "ab" if given[x].itemsize == 1}
        wide: Any = {x: Tensors(y.scratch[0], given[f"scale_{x}"], None) for x, y in passes.items()}
        product = _WideBuilder(
            replace(gemm, a=_unpacked(gemm.a, dtype), b=_unpacked(gemm.b, dtype)),
            replace(config, a_k_major=config.a_k_major or "a" in passes, b_k_major=True),
        )
        launches = [*passes.values(), *product.launches(replace(inputs, **wide), out)]
        if not gemm.span:
            return launches
        exact = GemmBuilder(gemm, replace(config, tile=self.tile.exact))
        flags = {f"flags_{x}": passes.get(x, passes["b"]).scratch[1] for x in "ab"}
        kernel, grid = assemble(redo_kernel, **exact.parts()), (config.max_programs, 1, 1)
        constants = exact.constants() | {"FLAGS": len(flags["flags_b"])}
        return [*launches, Launch(kernel, grid, **flags, **given, **constants)]

    def _unpack(self, side: str, given: dict[str, Any], dtype: torch.dtype) -> Launch:
        gemm, data, parts = self.gemm, given[side], self.parts()
        programs = 2 * self.config.max_programs  # each cube has two vector cores
        own = {f"{x}_A": parts[f"{x}_{side.upper()}"] for x in ("LOAD", "DECODE", "BLOCK_SCALE")}
        scratch = [data.new_empty(data.shape, dtype=dtype)]
        scratch += [data.new_empty(programs, dtype=torch.int32)] if gemm.span else []
        return Launch(
            assemble(unpack_kernel, **own),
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


class _WideBuilder(AscendBuilder):
    def parts(self, **own: Function) -> dict[str, Function]:
        return super().parts(DOT=fp8_dot, **own)  # there is nothing left to upcast


def _unpacked(operand: Operand, dtype: torch.dtype) -> Operand:
    return Operand(dtype, 1, Grid(Recipe.TENSORWISE) if operand.recipe.span else operand.grid)
