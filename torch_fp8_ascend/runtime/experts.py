"""An eager mixture of experts: its paths, its launches and its self-check."""

import random
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend.backends.ascend.nz import plain_format
from torch_fp8_ascend.backends.planner import plan_gemm, plan_routing, time_of
from torch_fp8_ascend.backends.request import DECODE_ROWS, Request
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.config import ExpertsConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.reference.experts import Projection, SortedMixture
from torch_fp8_ascend.runtime import gemm_execution, record, selector
from torch_fp8_ascend.runtime.conversion import Conversion
from torch_fp8_ascend.runtime.launch_cache import Signature, launch_all
from torch_fp8_ascend.runtime.paths import PLAIN_TORCH, Path, levels
from torch_fp8_ascend.runtime.settings import Settings
from torch_fp8_ascend.runtime.strides import as_rows, vector
from torch_fp8_ascend.runtime.unfused_experts import UnfusedMixture
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.groups import Groups
from torch_fp8_ascend.scaling.inputs import Inputs
from torch_fp8_ascend.scaling.layers import Mixture, read_mixture
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.quantization import scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.mixtures import OVERFLOWING_GAIN, Mixtures

_OP, _E4M3 = "fp8_ascend.fused_experts", torch.float8_e4m3fn
_EXPERTS_CHECKED = 4
_MOST_PAIRS = 2**24


class Arguments(NamedTuple):
    """Those of the op, in its order."""

    x: torch.Tensor
    w13: torch.Tensor
    w13_scale: torch.Tensor
    w2: torch.Tensor
    w2_scale: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    recipe: str
    act_fn: str
    activations: str
    w13_input_scale: torch.Tensor | None
    w2_input_scale: torch.Tensor | None

    @property
    def projections(self) -> tuple[Projection, Projection]:
        first = Projection(self.w13, self.w13_scale, self.w13_input_scale)
        return first, Projection(self.w2, self.w2_scale, self.w2_input_scale)

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.x, *self.projections, self.topk_weights, self.topk_ids


def fused_experts(target: Target, args: Arguments) -> torch.Tensor:
    signature = Signature(_OP, target, args)
    if results := signature.replay():
        return results[0]
    mixture = read_mixture(*args)
    if mixture.is_empty:
        record.note(_OP, args.recipe, "torch", "a size is 0")
        return args.x.new_zeros(args.x.shape)
    if reason := _why_unfused(mixture):
        record.note(_OP, args.recipe, "torch", f"torch ops around GEMMs in fp32, as {reason}")
        return UnfusedMixture(mixture, *args.tensors).output()
    inputs, (first, second) = _lay_out(mixture, args)
    routing = args.topk_ids.dtype, args.topk_weights.dtype
    work = EagerExperts(target, args.x.device, mixture, first, second, *routing)
    path, (out, launches) = selector.run(work, lambda path: work.run(args, inputs, path))
    record.note_path(_OP, args.recipe, path)
    signature.remember(args.recipe, path, [out], launches)
    return out


def gradients(grad: torch.Tensor, args: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """Of x and of `topk_weights`."""
    mixture = read_mixture(*args)
    if mixture.is_empty:
        return args.x.new_zeros(args.x.shape), args.topk_weights.new_zeros(args.topk_ids.shape)
    return UnfusedMixture(mixture, *args.tensors).gradients(grad)


def _why_unfused(mixture: Mixture) -> str | None:
    if mixture.activations == "weight_only" and mixture.dtype == torch.float32:
        return "the fused kernels would round an fp32 input to 16 bits"
    return "the fused kernels count tokens in fp32" if mixture.pairs > _MOST_PAIRS else None


def _lay_out(mixture: Mixture, args: Arguments) -> tuple[Any, ...]:
    """The two GEMMs' inputs, with an empty A for each, and their requests."""
    both = (
        _lay_out_gemm(mixture, projection, n)
        for projection, n in zip(
            args.projections, (mixture.intermediate, mixture.hidden), strict=True
        )
    )
    return tuple(zip(*both, strict=True))


def _lay_out_gemm(mixture: Mixture, projection: Projection, n: int) -> tuple[Inputs, Request]:
    weight, weight_scale, static = projection
    shape, recipe = (mixture.pairs, weight.shape[2]), Recipe.TENSORWISE
    dtype = mixture.dtype if mixture.activations == "weight_only" else _E4M3
    scales = [] if static is None else [static]
    if mixture.activations == "dynamic":
        recipe = mixture.input_recipe
        scales = [weight.new_empty(scale_shape(shape, recipe), dtype=recipe.scale_dtype)]
    a, b = (
        Operand(of, 1, Grid(x, "pairs" if x is Recipe.BLOCK_1X32 else "strided"))
        for of, x in ((dtype, recipe), (weight.dtype, mixture.recipe))
    )
    gemm = Gemm(shape[0], n, shape[1], a, b, mixture.dtype, False, Groups(mixture.experts, "m"))
    operands = weight.new_empty(shape, dtype=dtype), plain_format(weight)
    call = Call(*operands, Scaling(scales), Scaling([weight_scale]), None, None, None, (), False)
    inputs, request = gemm_execution.lay_out(call, gemm)
    return inputs, replace(request, of_experts=True)


@dataclass(frozen=True)
class EagerExperts(selector.Work):
    what = "a mixture of experts"
    mixture: Mixture
    first: Request
    second: Request
    ids: torch.dtype
    router: torch.dtype

    def paths(self, chosen: Settings) -> Iterable[Path]:
        mixture, found = self.mixture, []
        for level in levels(self.target, chosen):
            routing = plan_routing(level, mixture.experts, mixture.pairs, mixture.hidden)
            between = self._between(level)
            rows = between.plan(level) if between else None
            apart = self._activates_apart(level)
            first = self._ungated() if apart else self._gated(rows is None)
            both = plan_gemm(level, first), plan_gemm(level, self.second)
            cheapest = [x[0] for x in both]
            one, two = (next(config for config in x if not config.tile.folds) for x in both)
            smallest = [min(x, key=lambda config: config.tile.area) for x in both]
            choices = (cheapest, "cheapest"), ((one, two), "cheapest"), (smallest, "smallest")
            for (gated, down), reason in choices:
                redo = (one, two) if gated.tile.folds or down.tile.folds else None
                config = ExpertsConfig(routing, gated, rows, down, apart, redo)
                how = f", {down.multiply}" * (down.multiply != "fp8") + ", folded" * bool(redo)
                found.append(Path("triton", config, f"{reason} tiles for {level.name}{how}"))
        return [*dict.fromkeys(found), PLAIN_TORCH]

    def _between(self, level: Target) -> Conversion | None:
        """A row's amax spans many tiles, and no tile has room to encode FP8 in software.

        MX's short blocks cost the epilogue more than they cost a launch of their own.
        """
        recipe, is_static = self.second.gemm.a.recipe, self.mixture.activations == "static"
        in_epilogue = (recipe.span == 128 or is_static) and level.fp8 != "emulated"
        if self.mixture.activations == "weight_only" or in_epilogue:
            return None
        return self._conversion()

    def _activates_apart(self, level: Target) -> bool:
        """A gated tile is a whole block of two weights, so a few rows leave most cores idle."""
        if not level.activates_apart or self.mixture.pairs > DECODE_ROWS or self._between(level):
            return False
        requests = self._gated(writes_next_input=True), self._ungated()
        fused, apart = (time_of(level, plan_gemm(level, x)[0], x) for x in requests)
        return apart + level.launch_cost < fused

    def _ungated(self) -> Request:
        return replace(self.first, gemm=replace(self.first.gemm, n=2 * self.mixture.intermediate))

    def _conversion(self) -> Conversion:
        mixture, recipe = self.mixture, self.second.gemm.a.recipe
        op = "cast" if mixture.activations == "static" else "quantize"
        sizes = mixture.dtype, _E4M3, mixture.intermediate
        return Conversion(self.target, self.device, op, recipe, *sizes)

    def _gated(self, writes_next_input: bool) -> Request:
        request, following = replace(self.first, gated=True), self.second.gemm.a
        if not writes_next_input:
            return request
        gemm = replace(request.gemm, out_dtype=following.dtype)
        return replace(request, gemm=gemm, result_span=following.recipe.span)

    def run(
        self, args: Arguments, inputs: tuple[Inputs, Inputs], path: Path
    ) -> tuple[torch.Tensor, list[Launch]]:
        mixture, config, target = self.mixture, path.config, self.target
        if config is None:
            return SortedMixture(mixture, *args.tensors).output(), []
        divide = target.division("scale" if mixture.activations == "static" else "amax")
        build = target.experts_builder()(mixture, config, divide, vector(args.topk_ids), *inputs)
        out, rows = args.x.new_empty(args.x.shape), inputs[1].a
        gated = args.x.new_empty(rows.data.shape) if config.between else rows.data
        steps = [(config.routing, build.dispatch(as_rows(args.x), vector(args.topk_weights)))]
        if config.activates_apart:
            first = target.builder(self._ungated().gemm, config.gated)
            steps.append((config.gated, build.ungated(first, gated)))
        else:
            first = target.builder(self._gated(config.between is None).gemm, config.gated)
            steps.append((config.gated, [build.gated(first, gated)]))
        if config.between:
            tensors: Any = gated, rows.data, rows.scale if rows.blocks is None else rows.blocks
            steps.append((config.between, self._conversion().launches(config.between, *tensors)))
        steps.append((config.down, [build.down(target.builder(self.second.gemm, config.down))]))
        steps.append((config.routing, [build.combine(out)]))
        if config.redo:
            gemms = self._gated(writes_next_input=True).gemm, self.second.gemm
            builders = map(target.builder, gemms, config.redo)
            steps.append((config.routing, build.redo(*builders, gated, out)))
        for part, launches in steps:
            launch_all(target, part, self.device, launches)
        return out, [launch for _, launches in steps for launch in launches]

    def kernel_key(self) -> Hashable:
        """The kernels take any number of tokens."""
        return self.device, replace(self.mixture, tokens=0), self.ids, self.router

    def check(self, path: Path) -> Check:
        """An expert with more than a tile of rows, and sizes in the regimes of the call's."""
        mixture, config = self.mixture, path.config
        probe = Mixtures(
            tokens=max(config.gated.tile.m, config.down.tile.m) + 3,
            top_k=mixture.top_k,
            experts=min(mixture.experts, _EXPERTS_CHECKED),
            hidden=_shortened(mixture.hidden, max(config.gated.tile.k, config.routing.k // 2, 128)),
            intermediate=_shortened(mixture.intermediate, max(config.down.tile.k, 128)),
            recipe=mixture.recipe.value,
            act_fn=mixture.act_fn,
            activations=mixture.activations,
            dtypes=(mixture.dtype, mixture.weights, self.router, self.ids),
            styles=tuple(
                Style("rows" if x.memory.b_k_major else "columns")
                for x in (self.first, self.second)
            ),
            folded=bool(config.redo),
        )

        def compare() -> None:
            for gain in (0, OVERFLOWING_GAIN) if config.redo else (0,):
                case = replace(probe, gain=gain).draw(random.Random(0)).on(self.device)
                args = Arguments(*case.args)
                inputs, (first, second) = _lay_out(small := read_mixture(*args), args)
                work = replace(self, mixture=small, first=first, second=second)
                case.check(work.run(args, inputs, path)[:1])

        return Check(f"experts {path.name}: {probe!r} {config!r}", compare)


def _shortened(size: int, step: int) -> int:
    """Three steps at most, with the same last one."""
    return min(size, 2 * step + (size - 1) % step + 1)
