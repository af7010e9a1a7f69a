"""Runs a described GEMM eagerly, on the first path that has earned trust."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.ops import gemm_check, gemm_execution, record
from torch_fp8_ascend.ops.layouts import copy_into
from torch_fp8_ascend.ops.npu_format import is_plain
from torch_fp8_ascend.ops.repeats import MOST_KNOWN, Signature
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.sizes import contiguous_dim
from torch_fp8_ascend.targets.paths import Path, Request, gemm_paths
from torch_fp8_ascend.targets.settings import Settings, settings
from torch_fp8_ascend.targets.target import Target
from torch_fp8_ascend.targets.trust import first_trusted

_NOTHING_TO_SUM: Path[GemmConfig] = Path("torch", reason="a size is 0")


def scaled_mm(
    op: object,
    target: Target,
    args: Sequence[Any],
    bind: Callable[..., Call[torch.Tensor]],
    out: torch.Tensor | None = None,
    read: Callable[..., Gemm] | None = None,
) -> torch.Tensor:
    """`bind` takes `args`. So does `read`, for a call that `describe` would not read."""
    signature = Signature(op, target, args if out is None else (*args, "out", out))
    if results := signature.repeat():
        return results[0]

    if signature.known:
        gemm = signature.known.work
    else:
        gemm = read(*args) if read else describe(bind(*args), out)
    call = bind(*args)
    in_place = out if out is not None and _can_write_in_place(out, call, gemm) else None
    inputs, request = gemm_execution.lay_out(call, gemm, in_place)
    path = choose(target, call.a.device, request, settings())
    record.note_path(op, gemm, path)
    launches: list[Launch] = []
    if path.config is None:
        result = gemm_execution.run(path, gemm, inputs)
    else:
        result, launches = gemm_execution.run_kernels(path.config, gemm, inputs, in_place)
    # An `out` may overlap an input in one call and not in the next.
    signature.remember(gemm, path, [result], launches if out is None else [])
    return result if out is None or out is result else copy_into(out, result)


@functools.lru_cache(maxsize=MOST_KNOWN)
def choose(
    target: Target, device: torch.device, request: Request, chosen: Settings
) -> Path[GemmConfig]:
    gemm = request.gemm
    if 0 in (gemm.m, gemm.n, gemm.groups.count if gemm.groups else gemm.k):
        return _NOTHING_TO_SUM
    paths = gemm_paths(target, device, request, chosen)
    check_for = functools.partial(gemm_check.eager_check, target, device, request)
    return first_trusted(target, device, "a GEMM", paths, check_for, chosen.strict)


def _can_write_in_place(out: torch.Tensor, call: Call[torch.Tensor], gemm: Gemm) -> bool:
    if not is_plain(out):
        raise ScaledMMError("out must be in the ND format, but is in a private one such as NZ")
    if out.shape != (gemm.m, gemm.n):
        return False
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ScaledMMError(f"out must not overlap itself, but has strides {out.stride()}")
    return contiguous_dim(out.shape, out.stride(), preferred=1) == 1 and not any(
        tensor is not None and _overlaps(out, tensor) for _, tensor in call.tensors
    )


def _overlaps(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Errs towards True, which costs only a copy."""
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
