"""Makes the launches of the forms of GEMM that only Ascend's tables offer."""

from torch_fp8_ascend.backends.ascend import dots
from torch_fp8_ascend.backends.ascend.folding import folding_loop
from torch_fp8_ascend.backends.ascend.forms import UbSumTile
from torch_fp8_ascend.backends.ascend.rescaling import by_e8m0_lean
from torch_fp8_ascend.kernels.assembly import Function
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.gemm.builder import GemmBuilder
from torch_fp8_ascend.kernels.gemm.dots import fp8_dot
from torch_fp8_ascend.kernels.gemm.operands import load_k_major
from torch_fp8_ascend.kernels.unpacking.builder import UnpackingBuilder
from torch_fp8_ascend.scaling.describe import Gemm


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
        if config.tile.folds:
            parts["MAIN_LOOP"] = folding_loop
        return parts | ({"MX_DOT": dots.mx_dot_in_ub} if isinstance(config.tile, UbSumTile) else {})


class AscendUnpackingBuilder(UnpackingBuilder):
    pass_programs = 2  # each cube has two vector cores

    def wide_builder(self, gemm: Gemm, config: GemmConfig) -> GemmBuilder:
        return _WideBuilder(gemm, config)


class _WideBuilder(AscendBuilder):
    def parts(self, **own: Function) -> dict[str, Function]:
        return super().parts(DOT=fp8_dot, **own)  # there is nothing left to upcast
