"""The ways to run a call, in order of preference. The selector takes the first that works."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from torch_fp8_ascend.backends.planner import plan_gemm
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.config import ExpertsConfig, GemmConfig, RowConfig
from torch_fp8_ascend.runtime import tuning
from torch_fp8_ascend.runtime.settings import FORCED, Settings

# The words of the tuning file, of `record` and of TORCH_FP8_ASCEND_FORCE.
_PUBLIC_WORDS = {"dot_scaled": "dot_scaled", "fp8": "fp8", "upcast": "widened", "emulated": "bytes"}


@dataclass(frozen=True)
class Path:
    kind: Literal["triton", "vendor", "torch", "eager op", "unfused"]
    config: Any = None  # from kernels/config.py, for a kernel of ours
    reason: str = field(default="", compare=False, repr=False)
    cause: str = field(default="", compare=False, repr=False)  # why the first path did not serve

    @property
    def name(self) -> str:
        """For a GEMM, this text is part of the tuning file's format."""
        config = self.config
        if isinstance(config, GemmConfig):
            word, tile = _PUBLIC_WORDS[config.multiply], config.tile
            return f"{word} {tile}, {tile.num_stages} stages, {len(tile.cost)} a core{tile.suffix}"
        if isinstance(config, RowConfig):
            return f"{'bytes' if config.emulated else 'fp8'} {config}"
        if isinstance(config, ExpertsConfig):
            return f"{_PUBLIC_WORDS[config.down.multiply]} {config}"
        return self.kind


PLAIN_TORCH = Path("torch", reason="plain torch ops")


def gemm_paths(
    target: Target, device: torch.device, request: Request, chosen: Settings
) -> Iterator[Path]:
    fastest = tuning.fastest(device, request.gemm)
    wants_vendor = chosen.backend == "vendor" or request.memory.b_nz  # `tune` times no NZ weight
    if fastest and not (wants_vendor and _vendor_path(target, request, chosen)):
        for path in every_gemm_path(target, request, chosen):
            if path.name == fastest:
                yield replace(path, reason=f"tune found it fastest: {fastest}")
        if fastest != "vendor":  # ours won, even if that tile cannot serve this call
            chosen = chosen._replace(backend="triton")
    yield from untuned_gemm_paths(target, request, chosen)


def untuned_gemm_paths(target: Target, request: Request, chosen: Settings) -> Iterator[Path]:
    to_vendor = _vendor_path(target, request, chosen)
    if to_vendor and chosen.backend == "vendor":
        yield replace(to_vendor, reason="TORCH_FP8_ASCEND_BACKEND is vendor")
    elif to_vendor and target.vendor and target.vendor.is_default(request):
        yield replace(to_vendor, reason="the vendor's kernel is the default for this call")
    is_refused = chosen.backend == "vendor" and not to_vendor
    refused = ", as the vendor's kernel does not take this call" if is_refused else ""
    for level in levels(target, chosen):
        configs = plan_gemm(level, request)
        best = configs[0]
        yield Path("triton", best, f"cheapest tile for {target.name}{_how(best)}{refused}")
        if best.multiply != "dot_scaled":
            # The cheapest of a quarter of the size or less, or else the smallest.
            smaller = min(configs, key=lambda x: max(x.tile.area, best.tile.area // 4))
            yield Path("triton", smaller, f"a smaller tile{_how(smaller)}")
    if to_vendor:
        yield to_vendor
    yield PLAIN_TORCH


def every_gemm_path(target: Target, request: Request, chosen: Settings) -> list[Path]:
    """What `tune` may choose from."""
    plans = (plan_gemm(level, request, for_tuning=True) for level in levels(target, chosen))
    paths = [Path("triton", config) for configs in plans for config in configs]
    to_vendor = _vendor_path(target, request, chosen)
    return list(dict.fromkeys([*paths, to_vendor] if to_vendor else paths))


def row_paths(target: Target, plan: Callable[[Target], RowConfig], chosen: Settings) -> list[Path]:
    unit = target.vector
    smaller = replace(unit, block=unit.block // 2, longest_row=unit.block // 2)
    configs = (plan(replace(x, vector=v)) for x in levels(target, chosen) for v in (unit, smaller))
    paths = (
        Path("triton", x, f"blocks for {target.name}{', bytes' * x.emulated}") for x in configs
    )
    return [*dict.fromkeys(paths), PLAIN_TORCH]


def levels(target: Target, chosen: Settings) -> Iterator[Target]:
    """The chip, and then the chip as if it could do less and less with FP8."""
    order: list[Any] = ["dot", "cast", "emulated"]
    for fp8 in order[max(order.index(target.fp8), FORCED.index(chosen.force)) :]:
        if fp8 == "dot" and target.scaled_dot:
            yield target
        yield replace(target, fp8=fp8, scaled_dot=False)


def _vendor_path(target: Target, request: Request, chosen: Settings) -> Path | None:
    allowed = chosen.backend != "triton" and not chosen.force and not request.memory.a_computed
    takes = allowed and target.vendor and target.vendor.supports(request)
    return Path("vendor", reason="the vendor's kernel") if takes else None


def _how(config: GemmConfig) -> str:
    split = f", with K split {config.split_k} ways to fill it" * (config.split_k > 1)
    return (
        f", {_PUBLIC_WORDS[config.multiply]}" * (config.multiply != "fp8")
        + config.tile.suffix
        + split
    )
