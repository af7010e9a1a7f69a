"""Compiled calls as the selector sees them: the eager paths, with the templates' checks."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend import patches
from torch_fp8_ascend.backends.planner import plan_gemm, plan_rows, time_of
from torch_fp8_ascend.backends.request import DECODE_ROWS, Memory, Request, in_fours
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.lowerings import epilogues, recovery, template_check
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import selector
from torch_fp8_ascend.runtime.paths import Path, every_gemm_path, gemm_paths, levels
from torch_fp8_ascend.runtime.settings import Settings, settings
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.layouts import is_k_major
from torch_fp8_ascend.scaling.sizes import ALIGNMENT, MAX_DIMENSION, contiguous_dim, holds

# One kernel serves every value of a dynamic M, so it is never tiled as if M were always tiny.
_LEAST_DYNAMIC_SIZE = 128
_UNKNOWN_SIZE = 4096


@dataclass(frozen=True)
class CompiledGemm(selector.Work):
    what = template_check.GEMM
    request: Request
    any_k: bool  # K is dynamic

    def paths(self, chosen: Settings) -> Iterable[Path]:
        """A path with no config leaves the call to the eager op."""
        request, target = self.request, self.target
        paths = list(gemm_paths(target, self.device, request, chosen))
        if paths[0].kind != "triton" or paths[0].config.tile.eager_only:
            return [Path("eager op", reason=paths[0].reason)]
        is_mx_stack = request.gemm.groups and request.gemm.span == 32
        if is_mx_stack and any(x.kind == "vendor" for x in paths):
            return [Path("eager op", reason="only the eager op can see that a weight is in NZ")]
        if request.memory.a_computed and not target.prologue_pays(paths[0].config, request):
            return [Path("unfused")]
        if not patches.takes_templates(self.device):
            cause = "fusion needs torch_npu 2.13.0 or later"
            return [Path("eager op", reason=f"no template, because {cause}", cause=cause)]
        # Inductor names the type of a template's output, so software cannot encode that one. And a
        # 950's compiler crashes on a GEMM that both encodes and decodes.
        encodes_a = request.memory.a_computed and target.fp8 != "emulated"
        may_emulate = not (request.gemm.out_dtype in FP8_DTYPES or encodes_a)
        paths = [x for x in paths if x.config and not x.config.tile.eager_only]
        paths = [x for x in paths if may_emulate or not x.config.emulated]
        kind: Any = "unfused" if request.memory.a_computed else "eager op"
        return [*paths, Path(kind, reason="no template serves it")]

    def check(self, path: Path) -> Check:
        return template_check.gemm(self.target, self.device, self.request, path, self.any_k)


@dataclass(frozen=True)
class CompiledLayer(selector.Work):
    """A GEMM that is gated, or quantises its result, or both."""

    what = template_check.LAYER
    part: CompiledGemm  # as it would run alone
    request: Request
    result: torch.dtype

    def paths(self, chosen: Settings) -> Iterable[Path]:
        """The parts have paths of their own, so they are the only fallback beyond a small tile."""
        alone, unfused = next(iter(self.part.paths(chosen))).config, Path("unfused")
        level = next(levels(self.target, chosen))
        if not alone or (alone.emulated and self.result in FP8_DTYPES):
            return [unfused]
        configs, whole = plan_gemm(level, self.request), self.part.request
        products = self.request.gemm.n * (1 + self.request.gated) // whole.gemm.n
        apart = products * (time_of(level, alone, whole) + level.launch_cost)
        pays = not self.request.prologue_rows or level.prologue_pays(configs[0], self.request)
        if not pays or time_of(level, configs[0], self.request) > apart:
            return [unfused]
        tiles = dict.fromkeys([configs[0], min(configs, key=lambda x: x.tile.area)])
        return [*(Path("triton", x, f"a fused layer for {level.name}") for x in tiles), unfused]

    def check(self, path: Path) -> Check:
        how = self.request, self.result, path, self.part.any_k
        return template_check.layer(self.target, self.device, *how)


@dataclass(frozen=True)
class CompiledQuantizer(selector.Work):
    what = template_check.CAST
    operand: Operand
    sizes: str  # a refusal holds for these alone
    both_axes: bool = False

    def paths(self, chosen: Settings) -> Iterable[Path]:
        usable = levels(self.target, chosen) if patches.takes_templates(self.device) else ()
        configs = (plan_rows(level, None, False) for level in usable)
        return [*dict.fromkeys(Path("triton", x) for x in configs), Path("unfused")]

    def check(self, path: Path) -> Check:
        return template_check.quantizer(
            self.target, self.device, self.operand, path, self.both_axes
        )


def choose(work: selector.Work) -> Choice:
    under_test = template_check.path_under_test(work.what)
    return Choice(work, under_test) if under_test else recovery.choose(work)


def tiles_to_time(choice: Choice) -> list[GemmConfig]:
    """For max-autotune: every sound tile that multiplies as the chosen one does, with no split."""
    work, multiply = choice.work, choice.path.config.multiply
    offered = every_gemm_path(work.target, work.request, settings())
    alike = [x.config for x in offered if x.config and x.config.multiply == multiply]
    whole = [replace(x, split_k=1) for x in alike if not x.tile.eager_only]
    return [x for x in whole if not selector.failure(work, Path("triton", x))]


def npu_backend() -> str:
    """torch_npu sets this variable while it compiles, however the user chose the backend."""
    return os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")


def fake_call(node: Any) -> Call[torch.Tensor]:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    return BINDERS[node.target](*args, **kwargs)


def why_not_template(call: Call[torch.Tensor], gemm: Gemm, target: Target) -> str | None:
    device = call.a.device
    if gemm.groups and not target.grouped_templates:
        return f"a grouped GEMM has no template on {target.name}"
    if gemm.groups and (gemm.groups.cut != "m" or holds(gemm.groups.count == 0)):
        return "a grouped GEMM has a template only where offsets divide A's rows"
    if gemm.groups and "swizzled" in (gemm.a.grid.layout, gemm.b.grid.layout):
        return "a grouped GEMM with swizzled scales has no template"
    if device.type == "npu" and npu_backend() != "default":
        return f"torch_npu's {npu_backend()} backend takes no Triton template"
    if device.type == "cpu" and config.cpu_backend != "triton":
        return f"Inductor's {config.cpu_backend} backend takes no Triton template"
    if any(holds(size == 0) for size in (gemm.m, gemm.n, gemm.k)):
        return "a size is 0"
    if any(holds(size > MAX_DIMENSION) for size in (gemm.m, gemm.n, gemm.k)):
        return "the eager op refuses this size"  # for a dynamic one, asking adds the guard
    if holds(gemm.m == 1) and holds(gemm.n == 1):
        return "Inductor would store a lone element with no mask"
    if device.type == "cpu" and any(x is not None and x.dim() == 0 for _, x in call.tensors):
        return "Inductor passes a 0-D CPU tensor by value"
    return None


def traced_work(
    node: torch.fx.Node, gemm: Gemm, target: Target, inline: bool, quantized: Collection[str] = ()
) -> CompiledGemm:
    """With the layouts as traced, to which the lowering then holds Inductor.

    An operand that is `quantized` by a kernel of ours is contiguous along K, as are its scales.
    """
    call = fake_call(node)
    a, b = (
        _layout(target, data, scaling.tensors[0], operand, gemm.k, name in quantized)
        for name, data, scaling, operand in (
            ("a", call.a, call.scaling_a, gemm.a),
            ("b", call.b, call.scaling_b, gemm.b),
        )
    )
    typical = replace(gemm, m=_typical(gemm.m), n=_typical(gemm.n), k=_typical(gemm.k))
    fours = _is_static(gemm.k) and in_fours(typical, a[2], b[2])
    memory = Memory(inline or a[0], b[0], (inline or a[1]) and b[1], inline, a[2] and b[2], fours)
    if gemm.groups:
        typical = replace(typical, groups=replace(gemm.groups, count=_typical(gemm.groups.count)))
    request = replace(Request.of(call, typical, memory), epilogue=epilogues.may_follow(node))
    request = replace(request, saves_pass=epilogues.saves_pass(node))
    return CompiledGemm(target, call.a.device, request, any_k=not _is_static(gemm.k))


def layer_work(
    part: CompiledGemm, width: Any, gated: bool, span: int, result: torch.dtype
) -> CompiledLayer:
    gemm = replace(part.request.gemm, n=_typical(width))
    request = replace(part.request, gemm=gemm, epilogue=True, gated=gated, result_span=span)
    return CompiledLayer(part.target, part.device, part, request, result)


def _layout(
    target: Target, data: torch.Tensor, scale: torch.Tensor, operand: Operand, k: Any, is_ours: bool
) -> tuple[bool, bool, bool]:
    """Whether the data is K-major, whether it is aligned, and whether its scales are K-major."""
    grid = operand.grid
    inner = contiguous_dim(data.shape[-2:], data.stride()[-2:], operand.k_dim)
    sizes = [k, data.stride(-1 - operand.k_dim), data.storage_offset()]
    sizes = sizes[:1] if is_ours or inner is None else sizes  # the lowering then has a fresh one
    aligned = target.guards_alignment and all(holds(x % ALIGNMENT == 0) for x in sizes)
    has_blocks = operand.recipe.span != 0 and _is_static(k) and grid.layout != "swizzled"
    along_k = -1 - grid.transposed - (grid.layout == "pairs")
    scales_k_major = has_blocks and (is_ours or is_k_major(grid, scale.stride(along_k)))
    return is_ours or inner != 1 - operand.k_dim, aligned, scales_k_major


def _is_static(size: Any) -> bool:
    return isinstance(size, int) or size.node.expr.is_number


def _typical(size: Any) -> int:
    if _is_static(size):
        return int(size)
    if statically_known_true(size <= DECODE_ROWS):
        return DECODE_ROWS
    return max(size.node.hint or _UNKNOWN_SIZE, _LEAST_DYNAMIC_SIZE)
