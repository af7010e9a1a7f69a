"""Which path a compiled GEMM takes: the eager op's order, with the templates' own checks."""

import dataclasses
import functools
import os
from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend.kernels.config import GemmConfig, RowConfig
from torch_fp8_ascend.lowerings import epilogues, template_check
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.layouts import is_k_contiguous
from torch_fp8_ascend.scaling.sizes import MAX_DIMENSION, contiguous_dim, holds
from torch_fp8_ascend.targets import trust
from torch_fp8_ascend.targets.paths import Path, Request, every_gemm_path, gemm_paths
from torch_fp8_ascend.targets.plan import Memory
from torch_fp8_ascend.targets.plan_rows import plan_rows
from torch_fp8_ascend.targets.settings import settings
from torch_fp8_ascend.targets.target import DECODE_ROWS, Target

# One kernel serves every value of a dynamic M, so it is never tiled as if M were always tiny.
_LEAST_DYNAMIC_SIZE = 128
_UNKNOWN_SIZE = 4096


def npu_backend() -> str:
    """torch_npu sets this variable while it compiles, however the user chose the backend."""
    return os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")


def fake_call(node: Any) -> Call[torch.Tensor]:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    return BINDERS[node.target](*args, **kwargs)


def why_not_template(call: Call[torch.Tensor], gemm: Gemm) -> str | None:
    device = call.a.device
    if gemm.groups:
        return "a grouped GEMM has no template"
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


def traced_request(node: torch.fx.Node, gemm: Gemm, target: Target, inline: bool) -> Request:
    """As far as the graph shows it. The lowering knows the layouts for sure."""
    call = fake_call(node)
    sides = (call.a, call.scaling_a.tensors[0], gemm.a), (call.b, call.scaling_b.tensors[0], gemm.b)
    a_k_contiguous, b_k_contiguous = (_is_k_contiguous(data, x) for data, _, x in sides)
    has_blocks = gemm.span != 0 and isinstance(gemm.k, int) and not inline
    scales_contiguous = has_blocks and all(
        x.grid.layout != "swizzled" and is_k_contiguous(x.grid, scale.stride(1 - x.grid.transposed))
        for _, scale, x in sides
    )
    memory = Memory(
        inline or a_k_contiguous, b_k_contiguous, target.descriptors, inline, scales_contiguous
    )
    typical = dataclasses.replace(gemm, m=_typical(gemm.m), n=_typical(gemm.n), k=_typical(gemm.k))
    return dataclasses.replace(
        Request.of(call, typical, memory), epilogue=epilogues.may_follow(node)
    )


def choose(target: Target, device: torch.device, request: Request) -> Path[GemmConfig]:
    """A template's path, or one with no config: the graph then calls the eager op."""
    if under_test := template_check.path_under_test():
        return under_test
    chosen = settings()
    paths = list(gemm_paths(target, device, request, chosen))
    if paths[0].kind != "triton":
        return Path("eager op", reason=paths[0].reason)
    # Inductor names the type of a template's output, so software cannot encode that one. And a
    # 950's compiler crashes on a GEMM that both encodes and decodes.
    encodes_a = request.memory.a_computed and target.fp8 != "bytes"
    refused = "bytes" if request.gemm.out_dtype in FP8_DTYPES or encodes_a else None
    paths = [path for path in paths if path.config and path.config.multiply != refused]
    paths.append(
        Path("unfused" if request.memory.a_computed else "eager op", reason="no template serves it")
    )
    check_for = functools.partial(template_check.gemm, target, device, request)
    return trust.first_trusted(target, device, "a compiled GEMM", paths, check_for, chosen.strict)


def trusted_tiles(
    target: Target, device: torch.device, request: Request, like: GemmConfig
) -> list[GemmConfig]:
    """For max-autotune: every tile that multiplies as `like` does, each in one kernel."""
    paths: list[Path[GemmConfig]] = [
        Path("triton", dataclasses.replace(path.config, splits=1))
        for path in every_gemm_path(target, request, settings())
        if path.config and path.config.multiply == like.multiply
    ]
    check_for = functools.partial(template_check.gemm, target, device, request)
    return [
        path.config
        for path in paths
        if path.config and trust.is_trusted(target, device, check_for(path))
    ]


def quantizer_target(target: Target, device: torch.device, operand: Operand) -> Target | None:
    """The target for which a fused quantiser may be written, if there is one."""
    chosen = settings()
    if chosen.force == "torch":
        return None
    if under_test := template_check.quantizer_under_test():
        return under_test
    in_software = target.fp8 == "bytes" or chosen.force == "bytes"
    rungs = [dataclasses.replace(target, fp8="bytes")]
    rungs = rungs if in_software else [target, *rungs]
    offered = {Path("triton", plan_rows(rung, None, False)): rung for rung in rungs}

    def check_for(path: Path[RowConfig]) -> trust.Check:
        return template_check.quantizer(offered[path], device, operand.recipe, operand.dtype)

    paths: list[Path[RowConfig]] = [*offered, Path("unfused")]
    path = trust.first_trusted(target, device, "a compiled cast", paths, check_for, chosen.strict)
    return offered.get(path)


def _is_k_contiguous(data: torch.Tensor, operand: Operand) -> bool:
    return contiguous_dim(data.shape, data.stride(), operand.k_dim) != 1 - operand.k_dim


def _typical(size: Any) -> int:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    if statically_known_true(size <= DECODE_ROWS):
        return DECODE_ROWS
    return max(size.node.hint or _UNKNOWN_SIZE, _LEAST_DYNAMIC_SIZE)
