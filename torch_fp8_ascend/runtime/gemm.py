"""An eager GEMM, dense or grouped: describe, select, launch."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_fp8_ascend.backends.ascend.nz import is_plain
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.runtime import gemm_check, gemm_execution, record, selector
from torch_fp8_ascend.runtime.launch_cache import Signature
from torch_fp8_ascend.runtime.paths import Path, gemm_paths
from torch_fp8_ascend.runtime.settings import Settings
from torch_fp8_ascend.runtime.strides import copy_into
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.sizes import contiguous_dim


@dataclass(frozen=True)
class EagerGemm(selector.Work):
    what = "a GEMM"
    request: Request

    def paths(self, chosen: Settings) -> Iterable[Path]:
        gemm = self.request.gemm
        if 0 in (gemm.m, gemm.n, gemm.groups.count if gemm.groups else gemm.k):
            return [Path("torch", reason="a size is 0")]
        return gemm_paths(self.target, self.device, self.request, chosen)

    def check(self, path: Path) -> Check:
        return gemm_check.eager_check(self.target, self.device, self.request, path)

    def kernel_key(self) -> Hashable:
        """An eager kernel takes any M."""
        return self.device, replace(self.request, gemm=replace(self.request.gemm, m=0))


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
    if results := signature.replay():
        return results[0]

    gemm = signature.entry.work if signature.entry else read(*args) if read else None
    call = bind(*args)  # after `read`, which refuses what this could not bind
    gemm = gemm or describe(call, out)
    in_place = out if out is not None and _can_write_in_place(out, call, gemm) else None
    inputs, request = gemm_execution.lay_out(call, gemm, in_place)

    def attempt(path: Path) -> tuple[torch.Tensor, list[Launch]]:
        if path.config is None:  # ahead of any op of ours that this path calls in turn
            record.note_path(op, gemm, path)
        return gemm_execution.run(target, gemm, inputs, path, in_place)

    path, (result, launches) = selector.run(EagerGemm(target, call.a.device, request), attempt)
    if path.config:
        record.note_path(op, gemm, path)
    # An `out` may overlap an input in one call and not in the next.
    signature.remember(gemm, path, [result], launches if out is None else [])
    return result if out is None or out is result else copy_into(out, result)


def _can_write_in_place(out: torch.Tensor, call: Call[torch.Tensor], gemm: Gemm) -> bool:
    if not is_plain(out):
        raise ScaledMMError("out must be in the ND format, but is in a private one such as NZ")
    if out.shape != (gemm.m, gemm.n):
        return False
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ScaledMMError(f"out must not overlap itself, but has strides {out.stride()}")
    # A shared storage counts as an overlap, which at worst costs a copy.
    storages = {x.untyped_storage().data_ptr() for _, x in call.tensors if x is not None}
    is_row_major = contiguous_dim(out.shape, out.stride(), preferred=1) == 1
    return is_row_major and out.untyped_storage().data_ptr() not in storages
