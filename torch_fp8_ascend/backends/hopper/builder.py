"""Puts Hopper's parts into a GEMM, in place of the portable ones."""

from typing import Any

import torch

from torch_fp8_ascend.backends.hopper import dots, mainloops, ptx, scheduler, tma
from torch_fp8_ascend.backends.hopper.tiles import PROMOTE_EVERY, HopperConfig, HopperTile
from torch_fp8_ascend.backends.request import DECODE_ROWS
from torch_fp8_ascend.kernels.assembly import Function
from torch_fp8_ascend.kernels.gemm.builder import Fusion, GemmBuilder
from torch_fp8_ascend.kernels.gemm.dots import upcast_dot
from torch_fp8_ascend.kernels.gemm.mainloops import block_loop, plain_loop
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.inputs import Inputs


class HopperBuilder(GemmBuilder):
    config: HopperConfig
    tile: HopperTile

    def scheduler(self) -> Function:
        return super().scheduler() if self.gemm.groups else scheduler.scaled_mm_kernel

    def parts(self, **own: Function) -> dict[str, Function]:
        parts, tile, span = super().parts(), self.tile, self.gemm.span
        parts["ENTRY"] = ptx.pdl_entry(tile.m <= DECODE_ROWS)
        parts["MAIN_LOOP"] = {
            "portable": parts["MAIN_LOOP"],
            "deferred": mainloops.deferred_loop,
            "halves": mainloops.halved_block_loop if span else mainloops.halved_loop,
            "prefetching": mainloops.prefetching_block_loop,
            "prefetching halves": mainloops.prefetching_halved_block_loop,
        }[tile.loop]
        if self.cut == "k" and span in (0, 128):
            parts["MAIN_LOOP"] = mainloops.segmented_loop
            parts["INNER_LOOP"] = block_loop if span else plain_loop
        if self.config.promote and tile.loop != "deferred":
            parts["DOT"] = dots.promoting_dot
        if tile.tma_load:
            parts |= dict.fromkeys(("LOAD_A", "LOAD_B"), tma.load_by_tma)
            parts |= dict.fromkeys(("SEEK_A", "SEEK_B"), tma.seek_row)
        parts |= ({"EPILOGUE": tma.store_by_tma} if tile.tma_store else {}) | own
        return _swapped(parts) if tile.swap else parts

    def constants(self) -> dict[str, Any]:
        constants, tail = super().constants(), self.config.tail or self.tile
        if self.gemm.groups:
            return constants
        del constants["BALANCED"]
        constants |= {"FLATTEN": self.tile.flatten, "TAIL_TILES": self.config.tail_tiles}
        constants |= {"TAIL_N": tail.n, "TAIL_K": tail.k, "TAIL_STAGES": tail.num_stages}
        return constants | {"PDL": self.config.pdl}

    def launches(
        self, inputs: Inputs, out: torch.Tensor, fusion: Fusion | None = None
    ) -> list[Launch]:
        launches = super().launches(inputs, out, fusion)
        launches[0].arguments["launch_pdl"] = self.config.pdl
        return launches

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
        tail_out = out if self.config.tail else None
        return arguments | ({} if self.gemm.groups else {"tail_out": tail_out})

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
        k = PROMOTE_EVERY if tile.loop == "deferred" else tile.k
        blocks = {"a": (self._rows_at_a_time(), k), "b": (tile.n, k)}
        tails = {"tail_a": (tile.m, tail.k), "tail_b": (tail.n, tail.k)} if tail else {}
        return blocks | tails if tile.tma_load else {}

    def _rows_at_a_time(self) -> int:
        return self.tile.m // 2 if "halves" in self.tile.loop else self.tile.m


def _swapped(parts: dict[str, Function]) -> dict[str, Function]:
    return parts | {
        **{f"{x}_{a}": parts[f"{x}_{b}"] for x in ("LOAD", "BLOCK_SCALE") for a, b in ("AB", "BA")},
        **{"MAIN_LOOP": mainloops.swapped_loop, "INNER_LOOP": parts["MAIN_LOOP"]},
        **{"RESCALE": dots.swapped_rescale, "INNER_RESCALE": parts["RESCALE"]},
        "DOT": dots.swapped_upcast_dot if parts["DOT"] is upcast_dot else parts["DOT"],
    }
