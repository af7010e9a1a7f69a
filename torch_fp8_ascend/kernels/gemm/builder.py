"""Chooses the parts and constants of a planned GEMM, and makes its launches."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_fp8_ascend.kernels.assembly import Function, assemble
from torch_fp8_ascend.kernels.codecs import decoder
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.gemm import (
    dense,
    dots,
    epilogues,
    mainloops,
    operands,
    rescaling,
    scales,
)
from torch_fp8_ascend.kernels.gemm.grouped import grouped_mm_kernel
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import FP4, FP8_MAX, as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, outer_stride

_BY_LAYOUT = {
    "strided": scales.load_strided,
    "pairs": scales.load_pairs,
    "swizzled": scales.load_swizzled,
}


@dataclass
class Fusion:
    """An epilogue of one's own, with a second weight that lies as B does, and a further output."""

    epilogue: Function
    b2: Tensors | None = None
    bias2: torch.Tensor | None = None
    out2: torch.Tensor | None = None


class GemmBuilder:
    """For eager launches and templates alike. A chip with parts of its own has a subclass."""

    def __init__(self, gemm: Gemm, config: GemmConfig) -> None:
        self.gemm, self.config, self.tile = gemm, config, config.tile
        self.cut = gemm.groups.cut if gemm.groups else None
        self.packing = 2 if gemm.b.dtype == FP4 else 1

    def scheduler(self) -> Function:
        return grouped_mm_kernel if self.gemm.groups else dense.scaled_mm_kernel

    def parts(self, **own: Function) -> dict[str, Function]:
        """By their slots. The caller's `own` take the place of the usual ones."""
        gemm, config = self.gemm, self.config
        dot = dots.fp8_dot if config.multiply == "fp8" else dots.upcast_dot
        by_e8m0 = rescaling.by_e8m0_upcast if config.multiply == "upcast" else rescaling.by_e8m0
        parts = {
            "MAIN_LOOP": self._main_loop(),
            "DOT": dots.fp4_dot if gemm.b.dtype == FP4 else dot,
            "MX_DOT": dots.mx_dot,
            "CODES_A": scales.load_codes,
            "RESCALE": by_e8m0 if gemm.span == 32 else rescaling.by_fp32,
            "EPILOGUE": epilogues.store if config.split_k == 1 else epilogues.store_partial,
        }
        for side, operand, k_major in (
            ("A", gemm.a, config.a_k_major),
            ("B", gemm.b, config.b_k_major),
        ):
            by_row = operand.recipe is Recipe.ROWWISE
            parts |= {
                f"LOAD_{side}": operands.load_k_major if k_major else operands.load_mn_major,
                f"SEEK_{side}": operands.seek,
                f"DECODE_{side}": decoder(operand.dtype, config.emulated),
                f"SCALE_{side}": scales.load_row_scales if by_row else scales.load_tensor_scale,
                f"BLOCK_SCALE_{side}": self._block_scale(operand, "mn"[side == "B"]),
            }
        return parts | own

    def constants(self) -> dict[str, Any]:
        gemm, tile = self.gemm, self.tile
        constants: dict[str, Any] = {
            "BLOCK_M": tile.m,
            "BLOCK_N": tile.n,
            "BLOCK_K": tile.k // self.packing,
            "STAGES": tile.num_stages,
            "GROUP_M": tile.group_m,
            "LIMIT": FP8_MAX.get(gemm.out_dtype) if self.config.split_k == 1 else None,
            "LONG_OFFSETS": self.config.long_offsets,
        }
        if not gemm.groups:
            return constants | {"SPLIT_K": self.config.split_k, "BALANCED": tile.balanced}
        constants |= {"CUT": self.cut, "SWIZZLED": self._swizzled(), "PACKING": self.packing}
        return constants | {"PADDED_TO": 4 * gemm.span if self.cut == "k" and gemm.span else 128}

    def template_head(self, given: dict[str, str]) -> list[str]:
        """Lines that a template may run before an earlier kernel has ended."""
        return []

    def template_arguments(self, given: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Lines for the top of a template, and the scheduler's arguments as source text."""
        return [], given

    def launches(
        self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None = None
    ) -> list[Launch]:
        """`out` is row-major, and contiguous if the GEMM is grouped."""
        gemm, config, tile = self.gemm, self.config, self.tile
        parts = self.parts(EPILOGUE=fusion.epilogue) if fusion else self.parts()
        kernel, out = assemble(self.scheduler(), **parts), self._stored(out)
        most = config.max_programs if gemm.groups else tile.most_programs(gemm.m, gemm.n)
        grid = min(config.max_programs, most), config.split_k, 1
        if config.split_k == 1:
            return [Launch(kernel, grid, **self.arguments(inputs, out, fusion), **self.constants())]
        assert fusion is None, "split-K has one accumulator and one output"
        partials = out.new_empty((config.split_k * gemm.m, gemm.n), dtype=torch.float32)
        products = self.arguments(Inputs(inputs.a, inputs.b, None, None, None), partials, None)
        reduction = Launch(
            self.reduction_kernel(),
            (cdiv(gemm.n, self.reduction_constants()["BLOCK_N"]), 1, 1),
            M=gemm.m,
            N=gemm.n,
            partials=partials,
            bias=inputs.bias,
            scale_result=inputs.scale_result,
            out=out,
            stride_out=outer_stride(out),
            **self.reduction_constants(),
        )
        return [Launch(kernel, grid, [partials], **products, **self.constants()), reduction]

    def reduction_kernel(self) -> Function:
        return assemble(dense.split_k_reduce_kernel, EPILOGUE=epilogues.store)

    def reduction_constants(self) -> dict[str, Any]:
        tile, limit = self.tile, FP8_MAX.get(self.gemm.out_dtype)
        return {
            "BLOCK_M": tile.m,
            "BLOCK_N": tile.n,
            "LIMIT": limit,
            "SPLIT_K": self.config.split_k,
        }

    def arguments(self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None) -> dict[str, Any]:
        gemm, config, second = self.gemm, self.config, fusion and fusion.b2
        arguments = {
            "M": gemm.m,
            "N": gemm.n,
            "K": gemm.k // self.packing,
            "bias": inputs.bias,
            "scale_result": inputs.scale_result,
            "out": out,
            "stride_out": outer_stride(out),
            "b2": second and self._stored(second.data),
            "scale_b2": second and second.scale,
            "blocks_b2": second and second.blocks,
            "bias2": fusion and fusion.bias2,
            "out2": fusion and fusion.out2,
        }
        if gemm.groups:
            arguments |= {"offs": inputs.offs, "groups": gemm.groups.count}
            arguments["step_out"] = _step(out, gemm.m * gemm.n)
            arguments["step_bias"] = _step(inputs.bias, gemm.n)
        arguments |= self._operand("a", gemm.a, inputs.a, config.a_k_major)
        return arguments | self._operand("b", gemm.b, inputs.b, config.b_k_major)

    def _operand(
        self, side: str, operand: Operand, tensors: Tensors, k_major: bool
    ) -> dict[str, Any]:
        data, blocks, stacked = tensors.data, tensors.blocks, tensors.data.dim() == 3
        stride, strides = outer_stride(data, k_major), (0, 0)
        if operand.grid.layout == "swizzled":  # tiles of 128 rows by 4 blocks
            strides = cdiv(self.gemm.k, 4 * self.gemm.span) * 512, 512
        elif blocks is not None:
            strides = blocks.stride(int(stacked)), blocks.stride(stacked + 1)
        found = {"stride": stride, "scale": tensors.scale, "blocks": blocks}
        found |= {"row_stride": strides[0], "k_stride": strides[1]}
        if self.gemm.groups:
            along_k = (1 if k_major else stride) * (self.cut == "k" and self._swizzled())
            scales_each = data.shape[-2] if operand.recipe is Recipe.ROWWISE else 1
            found |= {
                "step": data.stride(0) if stacked else along_k,
                "step_scale": _step(tensors.scale, scales_each),
                "step_blocks": blocks.stride(0) if stacked and blocks is not None else 0,
                "size": 0 if blocks is None else blocks.numel(),
            }
        return {side: self._stored(data)} | {f"{name}_{side}": x for name, x in found.items()}

    def _stored(self, tensor: torch.Tensor) -> torch.Tensor:
        """A kernel that is given bytes in place of FP8 converts them in software."""
        return as_bytes(tensor) if self.config.emulated else tensor

    def _swizzled(self) -> bool:
        """Whether `offs` divides swizzled scales."""
        divided = self.gemm.b if self.cut == "n" else self.gemm.a
        return self.cut is not None and divided.grid.layout == "swizzled"

    def _main_loop(self) -> Function:
        if self.config.multiply == "dot_scaled":
            return mainloops.dot_scaled_loop
        if self.gemm.span == 16:
            return mainloops.nvfp4_loop
        if self.gemm.span and self.cut == "k" and not self._swizzled():
            return mainloops.unaligned_block_loop
        return mainloops.block_loop if self.gemm.span else mainloops.plain_loop

    def _block_scale(self, operand: Operand, rows: str) -> Function:
        if operand.recipe is not Recipe.BLOCK_128X128:
            return _BY_LAYOUT[operand.grid.layout]
        return scales.load_128x128_unaligned if self.cut == rows else scales.load_128x128


def _step(tensor: torch.Tensor | None, each: int) -> int:
    """For a contiguous tensor of `each` elements, or of that many for each group."""
    return each if tensor is not None and tensor.numel() > each else 0
