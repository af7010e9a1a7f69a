"""Puts Hopper's kernels into a mixture of experts."""

from typing import Any

import torch
from triton import next_power_of_2

from torch_fp8_ascend.backends.hopper import experts
from torch_fp8_ascend.backends.request import DECODE_ROWS
from torch_fp8_ascend.kernels.assembly import assemble
from torch_fp8_ascend.kernels.experts.builder import ExpertsBuilder, Schedule
from torch_fp8_ascend.kernels.gemm.builder import GemmBuilder
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.sizes import cdiv

_MOST_UNSORTED_PAIRS = 4096  # each token's program reads them all
_COMPARED, _SORTED_AT_A_TIME = 2048, 8192
_WIDEST_ROW, _COMBINED = 8192, 1024


class HopperExpertsBuilder(ExpertsBuilder):
    def dispatch(self, x: torch.Tensor, weights: torch.Tensor) -> list[Launch]:
        mixture, choices = self.mixture, next_power_of_2(self.mixture.top_k)
        is_sorted = mixture.pairs > _MOST_UNSORTED_PAIRS
        width = min(_WIDEST_ROW, max(128, next_power_of_2(mixture.hidden)))
        arguments, written = self._dispatch_arguments(x, weights)
        dispatch = Launch(
            assemble(experts.dispatch_kernel, **self.quantizing),
            (mixture.tokens + cdiv(mixture.experts, choices) * (not is_sorted), 1, 1),
            written,
            **arguments,
            CHOICES=choices,
            CHUNK=cdiv(_COMPARED, choices),
            SORTED=is_sorted,
            BLOCK_K=width,
            num_warps=max(4, width // 1024),
            launch_pdl=True,
        )
        given = {"ids": self.ids, "offs": self.offs, "places": self.places, "pairs": mixture.pairs}
        options = {"CHUNK": _SORTED_AT_A_TIME, "num_warps": 16, "launch_pdl": True}
        sort = Launch(experts.sort_kernel, (mixture.experts, 1, 1), (), **given, **options)
        return [sort, dispatch] if is_sorted else [dispatch]

    def ungated(self, builder: GemmBuilder, out: torch.Tensor) -> list[Launch]:
        """For a decode. `out` is the second GEMM's A."""
        (m, n), (parts, given, written) = out.shape, self._activation(out)
        wide = out.new_empty((m, 2 * n), dtype=self.mixture.dtype)
        activate = Launch(
            assemble(experts.activate_kernel, **parts),
            (cdiv(n, 128), 1, 1),
            written,
            **{"scale_result": None, "out2": None} | given,
            wide=wide,
            out=out,
            M=m,
            N=n,
            BLOCK_M=DECODE_ROWS,
            LIMIT=FP8_MAX.get(out.dtype),
            launch_pdl=True,
        )
        return [self._gemm(builder, self.first, wide, {}, GATED=False), activate]

    def combine(self, out: torch.Tensor) -> Launch:
        mixture = self.mixture
        return Launch(
            experts.combine_kernel,
            (mixture.tokens * cdiv(mixture.hidden, _COMBINED), 1, 1),
            rows=self.results,
            ids=self.ids,
            places=self.places,
            out=out,
            experts=mixture.experts,
            K=mixture.hidden,
            TOP_K=mixture.top_k,
            BLOCK_K=_COMBINED,
            launch_pdl=True,
        )

    def _schedule(self, builder: Any) -> Schedule:
        """Each busy expert may end in a tile of one row."""
        mixture, tile = self.mixture, builder.tile
        busy = min(mixture.experts, mixture.pairs)
        tiles = (busy + (mixture.pairs - busy) // tile.m) * cdiv(builder.gemm.n, tile.n)
        more = {"LANES": next_power_of_2(mixture.experts), "launch_pdl": True}
        return experts.experts_mm_kernel, tiles, more
