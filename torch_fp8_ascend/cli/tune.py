"""Time every trusted path and tile for some GEMM shapes, and save the fastest for later runs."""

import argparse
import functools
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from torch_fp8_ascend import targets
from torch_fp8_ascend.cli import timing
from torch_fp8_ascend.cli.devices import CommandError, open_device
from torch_fp8_ascend.cli.model_shapes import read_config
from torch_fp8_ascend.kernels.operands import Inputs
from torch_fp8_ascend.ops import gemm_check, gemm_execution
from torch_fp8_ascend.ops.layouts import copyable
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.scaling.call import bind_v1
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.quantization import RECIPES
from torch_fp8_ascend.targets import paths, trust, tuning
from torch_fp8_ascend.targets.settings import settings

Shape = tuple[int, int, int]

_MS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
# Another path must beat the planner's own choice by more than a time varies between runs.
_NOISE = 1.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work", nargs="+", metavar="MxNxK|CONFIG", help="a shape, a config.json, or its folder"
    )
    parser.add_argument(
        "--m", dest="ms", nargs="+", type=int, default=_MS, help="token counts, for a model"
    )
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=RECIPES,
        help="of the weights (default: rowwise, or 128x128 for a model that has those scales)",
    )
    parser.add_argument("--fast-accum", action="store_true", help="as use_fast_accum=True")


def run(
    device_type: str | None,
    work: list[str],
    ms: list[int],
    recipes: list[str] | None,
    fast_accum: bool,
) -> int:
    from tqdm import tqdm

    cases = list(dict.fromkeys(case for item in work for case in _cases(item, ms, recipes)))
    device = open_device(device_type)
    if device.type == "npu" and os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise CommandError("torch_npu cannot capture the graphs to time: set TASK_QUEUE_ENABLE=1.")
    store, saved = tuning.store(device), True
    for shape, recipe in tqdm(cases, unit="shape"):
        gemm, times = _time_paths(device, shape, recipe, fast_accum)
        first = next(iter(times))
        best = min(times, key=lambda name: times[name] / (_NOISE if name == first else 1))
        saved &= store.add({tuning.shape_class(gemm): best})
        tqdm.write(
            f"{'x'.join(map(str, shape))} {recipe}: {best}; {times[best]:.1f} us, "
            f"{times[first] / times[best]:.2f}x the untuned choice, of {len(times)} tried"
        )
    if not saved:
        raise CommandError(f"Cannot write {store.path}. Set XDG_CACHE_HOME to a writable folder.")
    print(f"Saved in {store.path}")
    return 0


def _cases(item: str, ms: list[int], recipes: list[str] | None) -> list[tuple[Shape, str]]:
    has_blocks = False
    if match := re.fullmatch(r"(\d+)[xX,](\d+)[xX,](\d+)", item):
        shapes = [(int(match[1]), int(match[2]), int(match[3]))]
    elif Path(item).exists():
        layers, has_blocks = read_config(Path(item))
        shapes = [(m, n, k) for n, k in layers for m in ms]
    else:
        raise CommandError(
            f"{item!r} is neither a shape, such as 16x4096x4096, nor a file or folder"
        )
    if empty := [shape for shape in shapes if min(shape) < 1]:
        raise CommandError(f"M, N and K must be 1 or more, but got {empty[0]}")
    return list(itertools.product(shapes, recipes or ["128x128" if has_blocks else "rowwise"]))


def _time_paths(
    device: torch.device, shape: Shape, recipe: str, fast_accum: bool
) -> tuple[Gemm, dict[str, float]]:
    """The untuned choice comes first."""
    (m, n, k), target = shape, targets.require_target(device)
    a, scale_a = quantize(torch.randn(m, k, device=device), recipe.replace("128x", "1x"))
    w, scale_w = quantize(torch.randn(n, k, device=device), recipe)
    call = bind_v1(
        a, w.t(), scale_a, scale_w.transpose(0, 1), None, None, torch.bfloat16, fast_accum
    )
    gemm = describe(call)
    inputs, request = gemm_execution.lay_out(call, gemm, None)
    weights = [copyable(w).clone().view(w.dtype) for _ in range(timing.copies_to_rotate(n * k))]
    rotation = [replace(inputs, b=replace(inputs.b, data=weight)) for weight in weights]

    chosen = settings()._replace(backend="auto")
    offered = [next(paths.untuned_gemm_paths(target, request, chosen))]
    offered += paths.every_gemm_path(target, request, chosen)
    rivals: dict[str, Callable[[Inputs], object]] = {}
    multiplies: set[str] = set()
    for path in dict.fromkeys(offered):
        # Widening or decoding is never faster than a trusted way that does without.
        multiply = path.config.multiply if path.config else path.kind
        if multiply in ("widened", "bytes") and multiplies - {multiply, "vendor", "dot_scaled"}:
            continue
        check = gemm_check.eager_check(target, device, request, path)
        if trust.is_trusted(target, device, check):
            rivals[path.name] = functools.partial(gemm_execution.run, path, gemm)
            multiplies.add(multiply)
    if not rivals:
        raise CommandError(
            "No kernel passed its self-check. Run `python -m torch_fp8_ascend doctor`."
        )
    return gemm, timing.race(device, rivals, rotation)
