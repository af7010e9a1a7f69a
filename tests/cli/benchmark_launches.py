"""Saves what the calls of `report` launch. Runs on the double: benchmark_launches.py OUTPUT."""

import gc
import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import torch_fp8_ascend as fp8
from tests.ascend_speed import calls, collect
from tests.ascend_speed.works import Case
from torch_fp8_ascend import backends
from torch_fp8_ascend.diagnostics.benchmark.calls import SIZE, WORKS
from torch_fp8_ascend.diagnostics.benchmark.measure import path_of


def launches_of(name):
    def bind(*_):
        bound = WORKS[name].bind(*WORKS[name].operands(partial(torch.empty, device="npu"), SIZE))
        notes.clear()
        return bound

    with (
        fp8.record() as notes,
        collect.trusting(dot_scaled=True),
        mock.patch.object(calls, "benchmarked", bind, create=True),
    ):
        call = collect.collect(Case("benchmarked"), [SIZE] * 3)
    return call | {"work": name, "path": path_of(notes)}


if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in conftest.py
    chip = backends.require_target(torch.device("npu", 0)).name
    Path(sys.argv[1]).write_text(json.dumps([chip, list(map(launches_of, WORKS))]))
