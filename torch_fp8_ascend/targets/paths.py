"""The ways to run a call, in order of preference. `trust` takes the first that works."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, TypeVar

import torch

from torch_fp8_ascend.kernels.config import GemmConfig, RowConfig
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.targets import tuning, vendor
from torch_fp8_ascend.targets.plan import Memory, candidates
from torch_fp8_ascend.targets.settings import FORCED, Settings
from torch_fp8_ascend.targets.target import Target

Config = TypeVar("Config", GemmConfig, RowConfig)


@dataclass(frozen=True)
class Path(Generic[Config]):
    kind: Literal["triton", "vendor", "torch", "eager op", "unfused"]
    config: Config | None = None
    reason: str = field(default="", compare=False, repr=False)

    @property
    def name(self) -> str:
        """For a GEMM, this text is part of the tuning file's format."""
        config = self.config
        if isinstance(config, GemmConfig):
            tile = config.tile
            return f"{config.multiply} {tile}, {tile.num_stages} stages, {len(tile.cost)} a core"
        if isinstance(config, RowConfig):
            division = ", dividing by FMA" if config.divide_by_fma else ""
            return f"{'bytes' if config.as_bytes else 'fp8'} {config}{division}"
        return self.kind


@dataclass(frozen=True)
class Request:
    """All that decides which kernel a GEMM gets."""

    gemm: Gemm
    memory: Memory
    bias: torch.dtype | None = None
    scale_result: bool = False
    second_levels: tuple[bool, bool] = (False, False)  # of NVFP4
    epilogue: bool = False

    @staticmethod
    def of(call: Call[torch.Tensor], gemm: Gemm, memory: Memory) -> "Request":
        return Request(
            gemm,
            memory,
            None if call.bias is None else call.bias.dtype,
            call.scale_result is not None and gemm.out_dtype in FP8_DTYPES,
            (len(call.scaling_a.tensors) == 2, len(call.scaling_b.tensors) == 2),
        )


def gemm_paths(
    target: Target, device: torch.device, request: Request, chosen: Settings
) -> Iterator[Path[GemmConfig]]:
    fastest = tuning.fastest(device, request.gemm)
    if fastest and not (chosen.backend == "vendor" and _vendor_path(target, request, chosen)):
        for path in every_gemm_path(target, request, chosen):
            if path.name == fastest:
                yield replace(path, reason=f"tune found it fastest: {fastest}")
        if fastest != "vendor":  # ours won, even if that tile cannot serve this call
            chosen = chosen._replace(backend="triton")
    yield from untuned_gemm_paths(target, request, chosen)


def untuned_gemm_paths(
    target: Target, request: Request, chosen: Settings
) -> Iterator[Path[GemmConfig]]:
    gemm, to_vendor = request.gemm, _vendor_path(target, request, chosen)
    if to_vendor and chosen.backend == "vendor":
        yield replace(to_vendor, reason="TORCH_FP8_ASCEND_BACKEND is vendor")
    elif to_vendor and vendor.keeps(gemm, request.memory, request.bias):
        yield replace(to_vendor, reason="a large GEMM that the vendor's kernel served")
    is_refused = chosen.backend == "vendor" and not to_vendor
    refused = ", as the vendor's kernel does not take this call" if is_refused else ""
    for rung in _gemm_rungs(target, chosen.force):
        configs = candidates(rung, gemm, request.memory, request.epilogue)
        best = configs[0]
        yield Path("triton", best, f"cheapest tile for {target.name}{_how(best)}{refused}")
        if best.multiply != "dot_scaled":
            # The cheapest of a quarter of the size or less, or else the smallest.
            smaller = min(configs, key=lambda x: max(x.tile.area, best.tile.area // 4))
            yield Path("triton", smaller, f"a smaller tile{_how(smaller)}")
    if to_vendor:
        yield to_vendor
    yield Path("torch", reason="plain torch ops")


def every_gemm_path(target: Target, request: Request, chosen: Settings) -> list[Path[GemmConfig]]:
    """What `tune` may choose from."""
    paths: list[Path[GemmConfig]] = [
        Path("triton", config)
        for rung in _gemm_rungs(target, chosen.force)
        for config in candidates(rung, request.gemm, request.memory, request.epilogue)
    ]
    to_vendor = _vendor_path(target, request, chosen)
    return list(dict.fromkeys([*paths, to_vendor] if to_vendor else paths))


def _vendor_path(target: Target, request: Request, chosen: Settings) -> Path[GemmConfig] | None:
    allowed = target.vendor_gemm and chosen.backend != "triton" and not chosen.force
    takes = not request.memory.a_computed and vendor.supports(request.gemm, request.bias)
    return Path("vendor", reason="the vendor's kernel") if allowed and takes else None


def row_paths(
    target: Target, plan: Callable[[Target], RowConfig], chosen: Settings
) -> list[Path[RowConfig]]:
    unit = target.vector
    smaller = replace(unit, block=unit.block // 2, longest_row=unit.block // 2)
    paths: list[Path[RowConfig]] = []
    for fp8 in _fp8_levels(target, chosen.force):
        for vector in (unit, smaller, replace(smaller, divide_by_fma=not unit.divide_by_fma)):
            config = plan(replace(target, fp8=fp8, vector=vector))
            paths.append(
                Path("triton", config, f"blocks for {target.name}{', bytes' * config.as_bytes}")
            )
    return list(dict.fromkeys([*paths, Path("torch", reason="plain torch ops")]))


def _fp8_levels(target: Target, force: str) -> list[Literal["dot", "cast", "bytes"]]:
    levels: list[Literal["dot", "cast", "bytes"]] = ["dot", "cast", "bytes"]
    return levels[max(levels.index(target.fp8), FORCED.index(force)) :]


def _gemm_rungs(target: Target, force: str) -> Iterator[Target]:
    for fp8 in _fp8_levels(target, force):
        if fp8 == "dot" and target.scaled_dot:
            yield target
        yield replace(target, fp8=fp8, scaled_dot=False)


def _how(config: GemmConfig) -> str:
    split = f", with K split {config.splits} ways to fill it" * (config.splits > 1)
    return f", {config.multiply}" * (config.multiply != "fp8") + split
