"""Puts Hopper's parts into a GEMM, in place of the portable ones."""

from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend.backends.hopper import dots, mainloops, mx, operands, ptx, scheduler, tma
from torch_fp8_ascend.backends.hopper.tiles import (
    PROMOTE_EVERY,
    HopperConfig,
    HopperTile,
    TransposingTile,
)
from torch_fp8_ascend.kernels.assembly import Function, assemble
from torch_fp8_ascend.kernels.config import GemmConfig, Multiply
from torch_fp8_ascend.kernels.gemm import epilogues
from torch_fp8_ascend.kernels.gemm.builder import Fusion, GemmBuilder
from torch_fp8_ascend.kernels.gemm.dots import upcast_dot
from torch_fp8_ascend.kernels.gemm.mainloops import block_loop, plain_loop
from torch_fp8_ascend.kernels.gemm.scale_transpose import along_rows
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.unpacking.builder import UnpackingBuilder
from torch_fp8_ascend.kernels.unpacking.passes import any_raised_at_once
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.inputs import Inputs

_REDUCED_AT_A_TIME = 512


class HopperBuilder(GemmBuilder):
    config: HopperConfig
    tile: HopperTile

    def scheduler(self) -> Function:
        return super().scheduler() if self.gemm.groups else scheduler.scaled_mm_kernel

    def parts(self, **own: Function) -> dict[str, Function]:
        parts, tile, span = super().parts(), self.tile, self.gemm.span
        parts["ENTRY"] = ptx.pdl_entry(self.config.launches_next)
        parts["MAIN_LOOP"] = {
            "portable": parts["MAIN_LOOP"],
            "deferred": mainloops.deferred_block_loop if span else mainloops.deferred_loop,
            "halves": mainloops.halved_block_loop if span else mainloops.halved_loop,
            "prefetching halves": mainloops.prefetching_halved_block_loop,
            "diagonal": mx.diagonal_loop,
            "folding": mx.folding_loop,
        }[tile.loop]
        if tile.loop in ("diagonal", "folding"):
            parts |= {"MAIN_LOOP": mx.checked_loop, "INNER_LOOP": parts["MAIN_LOOP"]}
            parts |= {"FOUR_CODES_A": _codes(self.gemm.a), "FOUR_CODES_B": _codes(self.gemm.b)}
        if self.cut == "k" and span in (0, 128):
            parts["MAIN_LOOP"] = mainloops.segmented_loop
            parts["INNER_LOOP"] = block_loop if span else plain_loop
        if self.config.promote and tile.loop != "deferred":
            parts["DOT"] = dots.promoting_dot
        if tile.tma_load:
            parts |= dict.fromkeys(("LOAD_A", "LOAD_B"), tma.load_by_tma)
            parts |= dict.fromkeys(("SEEK_A", "SEEK_B"), tma.seek_row)
        elif self.config.b_k_major:
            parts["LOAD_B"] = operands.load_clamped
        parts |= ({"EPILOGUE": tma.store_by_tma} if tile.tma_store else {}) | own
        return _swapped(parts) if tile.swap else parts

    def constants(self) -> dict[str, Any]:
        constants, tail = super().constants(), self.config.tail or self.tile
        if self.gemm.groups:
            return constants
        del constants["BALANCED"]
        constants |= {"FLATTEN": self.tile.flatten, "TAIL_TILES": self.config.tail_tiles}
        constants |= {"TAIL_N": tail.n, "TAIL_K": tail.k, "TAIL_STAGES": tail.num_stages}
        return constants | {"PDL": self.config.pdl, "AHEAD": self.tile.ahead}

    def reduction_kernel(self) -> Function:
        return assemble(scheduler.split_k_reduce_kernel, EPILOGUE=epilogues.store)

    def reduction_constants(self) -> dict[str, Any]:
        width = max(16, _REDUCED_AT_A_TIME // self.tile.m)
        return super().reduction_constants() | {"BLOCK_N": width}

    def launches(
        self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None = None
    ) -> list[Launch]:
        before = []
        if isinstance(self.tile, TransposingTile) and inputs.a.blocks is not None:
            blocks, copy = along_rows(inputs.a.blocks)
            inputs, before = replace(inputs, a=replace(inputs.a, blocks=blocks)), [copy]
        launches = super().launches(inputs, out, fusion)
        for launch in launches:
            launch.arguments["launch_pdl"] = self.config.pdl
        return before + launches

    def arguments(self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None) -> dict[str, Any]:
        given, tile = super().arguments(inputs, out, fusion), self.tile
        arguments = given | ({} if self.gemm.groups else dict.fromkeys(("tail_a", "tail_b")))
        for name, block in self._descriptor_blocks().items():
            arguments[name] = tma.descriptor(given[name.removeprefix("tail_")], block)
        for side, tensors in (("a", inputs.a), ("b", inputs.b)) if tile.tma_load else ():
            arguments[f"stride_{side}"] = 0
            if tensors.data.dim() == 3:
                arguments[f"step_{side}"] = tensors.data.shape[1]
        if tile.tma_store:
            arguments["out"] = tma.descriptor(out, (self._rows_at_a_time(), min(tile.n, 128)))
        if self.gemm.groups:
            return arguments
        weights = (given["b"], given["stride_b"]) if tile.ahead else (None, None)
        arguments["weights"], arguments["stride_weights"] = weights
        return arguments | {"tail_out": out if self.config.tail else None}

    def template_head(self, given: dict[str, str]) -> list[str]:
        prefetch = scheduler.prefetch_first_tile
        if self.gemm.groups or not self.tile.ahead:
            return []
        return [f"{prefetch.fn.__name__}({', '.join(given[x] for x in prefetch.arg_names)})"]

    def template_arguments(self, given: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """A template makes its descriptors on the device, which takes a microsecond each."""
        arguments, lines = given | {"PDL": "False"}, []
        for name, block in self._descriptor_blocks().items():
            if (side := name.removeprefix("tail_")) in given:
                layout = f"[{'M' if side == 'a' else 'N'}, K], [{given[f'stride_{side}']}, 1]"
                made = f"tl.make_tensor_descriptor({given[side]}, {layout}, {list(block)})"
                lines += [f"tma_{side} = {made}"] if name == side else []
                # So only a program that has a tail makes the tail's.
                arguments[name] = f"tma_{side}" if name == side else made
                arguments[f"stride_{side}"] = "0"
        return lines, arguments

    def _descriptor_blocks(self) -> dict[str, tuple[int, int]]:
        tile, tail = self.tile, self.config.tail
        blocks: dict[str, tuple[int, int]] = {}
        for prefix, part in ("", tile), ("tail_", tail):
            if part and tile.tma_load:
                k = PROMOTE_EVERY if tile.loop == "deferred" else part.k
                blocks |= {f"{prefix}a": (self._rows_at_a_time(), k), f"{prefix}b": (part.n, k)}
        return blocks

    def _rows_at_a_time(self) -> int:
        return self.tile.m // 2 if "halves" in self.tile.loop else self.tile.m


class HopperUnpackingBuilder(UnpackingBuilder):
    pass_programs = 8  # only more threads keep more loads in flight
    any_raised = any_raised_at_once

    def wide_builder(self, gemm: Gemm, config: GemmConfig) -> GemmBuilder:
        multiply: Multiply = "fp8" if gemm.b.dtype == gemm.a.dtype else "upcast"
        return HopperBuilder(gemm, replace(config, multiply=multiply))

    def pass_parts(self, side: str) -> dict[str, Function]:
        codes = {"SPAN_SCALES": mx.span_scales, "FOUR_CODES_A": _codes(getattr(self.gemm, side))}
        return super().pass_parts(side) | (codes if self.tile.codes_in_fours else {})


def _codes(operand: Operand) -> Function:
    return mx.swizzled_codes if operand.grid.layout == "swizzled" else mx.consecutive_codes


def _swapped(parts: dict[str, Function]) -> dict[str, Function]:
    return parts | {
        **{f"{x}_{a}": parts[f"{x}_{b}"] for x in ("LOAD", "BLOCK_SCALE") for a, b in ("AB", "BA")},
        **{"MAIN_LOOP": mainloops.swapped_loop, "INNER_LOOP": parts["MAIN_LOOP"]},
        **{"RESCALE": dots.swapped_rescale, "INNER_RESCALE": parts["RESCALE"]},
        "DOT": dots.swapped_upcast_dot if parts["DOT"] is upcast_dot else parts["DOT"],
    }
