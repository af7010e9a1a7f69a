"""Makes the launches of a mixture of experts."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_fp8_ascend.kernels.assembly import Function, assemble
from torch_fp8_ascend.kernels.config import ExpertsConfig
from torch_fp8_ascend.kernels.experts import epilogues, routing
from torch_fp8_ascend.kernels.experts.scheduler import experts_mm_kernel
from torch_fp8_ascend.kernels.gemm import scales
from torch_fp8_ascend.kernels.gemm.builder import GemmBuilder
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.quantize.formula import mx_scale_by_bits
from torch_fp8_ascend.scaling.formats import FP8_MAX, as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.layers import Mixture
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, outer_stride

# A GEMM's scheduler, its number of programs, and the arguments that only it takes.
Schedule = tuple[Function, int, dict[str, Any]]


@dataclass
class ExpertsBuilder:
    """`first` and `second` are the inputs of the two GEMMs. Each one's A is yet to be written."""

    mixture: Mixture
    config: ExpertsConfig
    divide: Function
    ids: torch.Tensor
    first: Inputs
    second: Inputs

    def __post_init__(self) -> None:
        mixture, new_empty = self.mixture, self.ids.new_empty
        self.offs = new_empty(mixture.experts, dtype=torch.int32)
        self.places = new_empty(mixture.pairs, dtype=torch.int32)
        self.sorted_weights = new_empty(mixture.pairs, dtype=torch.float32)
        self.results = new_empty((mixture.pairs, mixture.hidden), dtype=mixture.dtype)
        self.quantizing = {"DIVIDE": self.divide, "MX_SCALE": mx_scale_by_bits}
        self.sizes = {"ids": self.ids, "tokens": mixture.tokens, "top_k": mixture.top_k}

    def dispatch(self, x: torch.Tensor, weights: torch.Tensor) -> list[Launch]:
        config, launches = self.config.routing, []
        grid = min(config.max_programs, self.mixture.tokens), 1, 1
        shared: dict[str, Any] = {"counts": None, "LANES": config.lanes, "CHUNK": config.chunk}
        if config.counted:
            shared["counts"] = counts = self.sorted_weights.new_empty((grid[0], 2, config.lanes))
            launches.append(Launch(routing.count_kernel, grid, [counts], **self.sizes, **shared))
        kernel = assemble(routing.dispatch_kernel, **self.quantizing)
        arguments, written = self._dispatch_arguments(x, weights)
        return [*launches, Launch(kernel, grid, written, **arguments, **shared, BLOCK_K=config.k)]

    def gated(
        self, builder: GemmBuilder, out: torch.Tensor, schedule: Schedule | None = None
    ) -> Launch:
        """`out` is the second GEMM's A, or else is wide, and still to be converted."""
        parts, given, written = self._activation(out)
        if self.mixture.recipe is Recipe.BLOCK_128X128 and self.mixture.intermediate % 128:
            parts["BLOCK_SCALE_B"] = scales.load_128x128_unaligned  # up starts inside a block
        launch = self._gemm(builder, self.first, out, parts, schedule, GATED=True, **given)
        launch.scratch += [x for x in written if x is not out]
        return launch

    def down(self, builder: GemmBuilder, schedule: Schedule | None = None) -> Launch:
        given: dict[str, Any] = {"GATED": False, "scale_result": self.sorted_weights}
        parts = {"EPILOGUE": epilogues.store_weighted}
        return self._gemm(builder, self.second, self.results, parts, schedule, **given)

    def combine(self, out: torch.Tensor) -> Launch:
        mixture, config = self.mixture, self.config.routing
        blocks = mixture.tokens * cdiv(mixture.hidden, config.k)
        return Launch(
            routing.combine_kernel,
            (min(config.max_programs, blocks), 1, 1),
            rows=self.results,
            places=self.places,
            out=out,
            experts=mixture.experts,
            K=mixture.hidden,
            BLOCK_K=config.k,
            **self.sizes,
        )

    def _activation(self, out: torch.Tensor) -> tuple[Any, dict[str, Any], list[torch.Tensor]]:
        """The gated epilogue's parts and arguments, and the tensors of the second GEMM's A."""
        rows = self.second.a
        written = self._scales_to_write(rows)
        store, given = epilogues.store, {}
        if out.dtype in FP8_MAX and written is None:
            store, given = epilogues.store_cast, {"scale_result": rows.scale}
        elif out.dtype in FP8_MAX:
            store, given = epilogues.store_quantized, {"out2": written}
        parts = self.quantizing | {"EPILOGUE": epilogues.gate, "STORE": store}
        parts["ACTIVATION"] = epilogues.ACTIVATIONS[self.mixture.act_fn]
        parts["ROUND"] = epilogues.ROUNDINGS[self.mixture.dtype]
        return parts, given, [x for x in (rows.data, written) if x is not None]

    def _dispatch_arguments(
        self, x: torch.Tensor, weights: torch.Tensor
    ) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """Also gives those of them that are written."""
        mixture, rows = self.mixture, self.first.a
        scales = self._scales_to_write(rows)
        outputs = {
            "out": as_bytes(rows.data) if self.config.gated.emulated else rows.data,
            "scales": scales,
            "offs": self.offs,
            "places": self.places,
            "sorted_weights": self.sorted_weights,
        }
        inputs = {
            "x": x,
            "stride": outer_stride(x),
            "weights": weights,
            "static": rows.scale if scales is None else None,
            "spans": 0 if scales is None else scales.numel() // mixture.pairs,
            "experts": mixture.experts,
            "K": mixture.hidden,
            "SPAN": 0 if scales is None else mixture.input_recipe.span,
            "LIMIT": FP8_MAX.get(rows.data.dtype),
        }
        return self.sizes | inputs | outputs, [x for x in outputs.values() if x is not None]

    def _scales_to_write(self, rows: Tensors) -> torch.Tensor | None:
        if self.mixture.activations != "dynamic":
            return None
        return rows.scale if rows.blocks is None else rows.blocks

    def _gemm(
        self,
        builder: GemmBuilder,
        inputs: Inputs,
        out: torch.Tensor,
        parts: Any,
        schedule: Schedule | None = None,
        **given: Any,
    ) -> Launch:
        scheduler, programs, more = schedule or self._schedule(builder)
        kernel = assemble(scheduler, **builder.parts(**parts))
        known = builder.arguments(inputs, out, None) | builder.constants()
        known |= {"offs": self.offs, **given}
        arguments = {name: known[name] for name in kernel.arg_names if name not in more}
        return Launch(kernel, (programs, 1, 1), [out], **arguments, **more)

    def _schedule(self, builder: GemmBuilder) -> Schedule:
        return experts_mm_kernel, builder.config.max_programs, {}
