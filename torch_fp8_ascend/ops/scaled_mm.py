"""Runs a described GEMM eagerly, on the first path that has earned trust."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.ops import execution, gemm_check, record
from torch_fp8_ascend.ops.layouts import copy_into
from torch_fp8_ascend.ops.npu_format import is_plain
from torch_fp8_ascend.ops.repeats import Repeats, signature
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.sizes import contiguous_dim
from torch_fp8_ascend.targets.paths import Path, Request, Settings, gemm_paths, settings
from torch_fp8_ascend.targets.target import Target
from torch_fp8_ascend.targets.trust import first_trusted

_MOST_KNOWN = 2**13
_NOTHING_TO_SUM: Path[GemmConfig] = Path("torch", reason="a size is 0")


@dataclass
class Known:
    gemm: Gemm
    path: Path[GemmConfig]
    repeats: Repeats | None


known: dict[Hashable, Known] = {}


def scaled_mm(
    op: object,
    call: Call[torch.Tensor],
    target: Target,
    out: torch.Tensor | None = None,
    gemm: Gemm | None = None,
) -> torch.Tensor:
    """`gemm` is for a call that `describe` would not read."""
    tensors, chosen = [tensor for _, tensor in call.tensors], settings()
    key = op, target, chosen, signature(call, tensors if out is None else [*tensors, out])
    seen = known.get(key)
    if seen and seen.repeats:
        record.note_path(op, seen.gemm, seen.path)
        return seen.repeats(tensors)

    gemm = gemm or (seen.gemm if seen else describe(call, out))
    in_place = out if out is not None and _can_write_in_place(out, call, gemm) else None
    inputs, request = execution.lay_out(call, gemm, in_place)
    path, repeats = choose(target, call.a.device, request, chosen), None
    record.note_path(op, gemm, path)
    if path.config is None:
        result = execution.run(path, gemm, inputs)
    else:
        result, launches = execution.run_kernels(path.config, gemm, inputs, in_place)
        if out is None and not seen:
            repeats = Repeats.of(call, result, launches)
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = Known(gemm, path, repeats)
    return result if out is None or out is result else copy_into(out, result)


@functools.lru_cache(maxsize=_MOST_KNOWN)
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
