"""Our kernels beside themselves less one of Hopper's techniques, on a row that it is meant for."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import torch_fp8_ascend as fp8
from benchmarks import blocks, mx, scaled_mm, timing, workers
from benchmarks.race import Function, Race
from benchmarks.results import WITHOUT, Result
from benchmarks.shapes import LAYERS
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.hopper import builder, mainloops, operands, target, tiles
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.gemm.operands import load_k_major
from torch_fp8_ascend.runtime import launch_cache, selector

_MODEL = "Llama-3-8B"
_replace: Any = replace


def _tiles(change: Callable[[Any], Any]) -> Callable[[], Any]:
    """A tile for which `change` gives None is not offered."""
    table = tiles._tiles
    return lambda: mock.patch.object(
        tiles, "_tiles", lambda *x: (*filter(None, map(change, table(*x))),)
    )


def _without_pdl() -> Any:
    refine = target.Hopper.refine
    return mock.patch.object(target.Hopper, "refine", lambda *x: _replace(refine(*x), pdl=False))


def _unless(is_dropped: Callable[[Any], bool]) -> Callable[[], Any]:
    return _tiles(lambda x: None if is_dropped(x) else x)


def _with(**changes: Any) -> Callable[[], Any]:
    return _tiles(lambda x: replace(x, **changes))


# Each technique's kind of call, its M, and what switches the technique off.
TECHNIQUES: dict[str, tuple[str, int, Callable[[], Any]]] = {
    "tma_load": ("128-block", 4096, _with(tma_load=False, tails=())),
    "tma_store": ("exact", 4096, _with(tma_store=False)),
    "flatten": ("fast", 4096, _with(flatten=False)),
    "tails": ("fast", 3000, _with(tails=())),
    "halves": ("128-block", 4096, _unless(lambda x: "halves" in x.loop)),
    "transposing": ("row-major", 4096, _unless(lambda x: x.eager_only)),
    "deferred": ("128-block", 16, _unless(lambda x: x.loop == "deferred")),
    "swap": ("fast", 16, _with(swap=False)),
    "pointers": ("exact", 16, _with(tma_load=True, ahead=0)),
    "clamping": (
        "128-block",
        16,
        lambda: mock.patch.object(operands, "load_clamped", load_k_major),
    ),
    "pdl": ("fast", 16, _without_pdl),
    "ahead": ("128-block", 16, _with(ahead=0)),
    "diagonal": ("MXFP8", 16, _unless(lambda x: x.loop == "diagonal")),
    "folding": ("MXFP8", 50, _unless(lambda x: x.loop == "folding")),
    "input unpacked": ("MXFP8", 128, _unless(lambda x: isinstance(x, tiles.UnpackedInputTile))),
    "segmented": (
        "along K",
        2048,
        lambda: mock.patch.object(mainloops, "segmented_loop", builder.plain_loop),
    ),
    "division": (
        "quantise",
        8192,
        lambda: mock.patch.object(target.Hopper, "division", Target.division),
    ),
}


def _prepared(kind: str, m: int, n: int, k: int) -> tuple[Race, Function]:
    if kind == "MXFP8":
        pairs: Any = [mx.operand(kind, n, k) for _ in range(timing.copies_to_rotate(n * k))]
        w = mx.exact_rows(pairs[0][0], pairs[0][1], slice(-scaled_mm.CHECKED, None))
        return mx.prepared(kind, m, k, pairs, w)
    weights = scaled_mm.rotated_weights(n, k)
    w = scaled_mm.last_rows(weights[0])
    if kind in ("fast", "exact"):
        return scaled_mm.prepared(m, weights, w, "tensorwise", kind == "fast")
    if kind in ("128-block", "row-major"):
        return blocks.prepared(m, weights, w, kind == "row-major")
    if kind == "quantise":
        inputs = [torch.randn(m, k, device=w_.device).bfloat16() for w_ in weights[:5]]
        return _beside_itself(lambda x: fp8.quantize(x, "rowwise")[0], inputs)
    a, scale_a, scale_b = scaled_mm.random_fp8(m, k), *(scaled_mm.scales(4 * x) for x in (m, n))
    offs = (torch.arange(1, 5, device=a.device) * (k // 4) - 16).int()
    rest = scale_a, scale_b, offs
    return _beside_itself(lambda x: torch._scaled_grouped_mm(a, x.t(), *rest), weights[:2])


def _beside_itself(function: Function, inputs: Any) -> tuple[Race, Function]:
    timing.serve("alone")
    right = function(inputs[0]).float()

    def check(side: str, result: torch.Tensor) -> None:
        assert (result.float() - right).norm() < 0.02 * right.norm(), side

    return Race(inputs, check), function


@contextlib.contextmanager
def _planned_afresh(switch: Any) -> Iterator[None]:
    def forget() -> None:
        launch_cache.entries.clear()
        selector._select.cache_clear()

    with switch:
        forget()
        yield
    forget()


def run(name: str) -> Iterator[Result]:
    kind, m, switch_off = TECHNIQUES[name]
    for layer in ["o"] if kind == "along K" else LAYERS[_MODEL]:
        race, function = _prepared(kind, m, *LAYERS[_MODEL][layer])
        for side, switch in (WITHOUT, switch_off()), ("default", contextlib.nullcontext()):
            with _planned_afresh(switch):
                race.enter("alone", function)
            race.graphs[side] = race.graphs.pop("alone")
        race.peaks.clear()
        yield race.result(f"`{name}`: {kind}, M = {m}", WITHOUT, layer, m)


def jobs() -> dict[str, workers.Job]:
    is_hopper = isinstance(backends.target_for(timing.accelerator()), target.Hopper)
    return {name: functools.partial(run, name) for name in TECHNIQUES if is_hopper}
