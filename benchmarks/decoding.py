"""The 910B's path, which decodes bytes, beside a bf16 matmul."""

import functools
import os
from collections.abc import Iterator
from unittest import mock

from benchmarks import scaled_mm
from benchmarks.results import Result
from benchmarks.shapes import EVERY_LAYER
from benchmarks.workers import Job


def run(layer: str) -> Iterator[Result]:
    weights = scaled_mm.rotated_weights(*EVERY_LAYER[layer])
    wide, w = scaled_mm.widened(weights), scaled_mm.last_rows(weights[0])
    for m in (1, 16):
        race, gemm = scaled_mm.prepared(m, weights, w, "rowwise")
        scaled_mm.enter_bf16(race, m, wide)
        with mock.patch.dict(os.environ, TORCH_FP8_ASCEND_FORCE="bytes"):
            calls = race.enter("default", gemm)
        if "bytes" not in calls[0].reason:
            raise AssertionError(f"it ran {calls}")
        yield race.gemm_result("M <= 16, emulated FP8", "bf16", layer, m, *EVERY_LAYER[layer])


def jobs() -> dict[str, Job]:
    return {layer: functools.partial(run, layer) for layer in EVERY_LAYER}
