"""Saves what some works launch. Runs on the double: collect.py OUTPUT CHIP MxNxK WORK..."""

import contextlib
import dataclasses
import gc
import json
import sys
from pathlib import Path
from unittest import mock

import npu_double
import torch
from torch.utils._pytree import tree_leaves

from tests.ascend_compile.capture import every_option, job_for
from tests.ascend_speed import calls
from tests.ascend_speed.works import WORKS

# A table of integers this short, such as group offsets, may steer a kernel.
LONGEST_TABLE = 2**15


@contextlib.contextmanager
def trusting(dot_scaled, tuned=None):
    """Passes every path with no self-check."""
    from torch_fp8_ascend import backends
    from torch_fp8_ascend.runtime import launch_cache, tuning

    target = backends.target_for(torch.device("npu", 0))
    scaled_dot = dot_scaled and target.scaled_dot
    target = dataclasses.replace(target, self_check=False, scaled_dot=scaled_dot)
    launch_cache.entries.clear()
    with (
        mock.patch.object(backends, "target_for", lambda device: target),
        mock.patch.object(tuning, "fastest", lambda device, gemm: tuned),
        every_option(),
    ):
        yield


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def describe(launch, given, buffers, known):
    """`given` holds the launch's arguments with their tensors, which the double's record lacks."""
    job = job_for(launch, launch.kernel.__name__)
    arguments, views = {}, []
    for name in job["signature"]:
        value = given[name]
        if isinstance(value, torch.Tensor):
            address = value.data_ptr()
            owner = next((x for x in buffers if address - x["address"] in range(x["bytes"])), None)
            if owner is None:
                buffers.append(owner := buffer_of(value, "scratch"))
            views.append((buffers.index(owner), value.nbytes))
            value = known.get(name) or table_in(value, owner["role"])
        arguments[name] = value
    grid = [*launch.grid, 1, 1][:3]
    return {"job": job, "arguments": arguments, "grid": grid, "views": views}


def table_in(tensor, role):
    """Scratch reads as zeros: a flag that an earlier launch raises for rare data stays down."""
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.numel() > LONGEST_TABLE:
        return None
    return tensor.flatten().tolist() if role == "input" else [0] * tensor.numel()


def buffer_of(tensor, role):
    return {"role": role, "address": tensor.data_ptr(), "bytes": tensor.nbytes}


def planned_cycles():
    """What the tile costs say of the last call's GEMM, if it was a dense one."""
    from torch_fp8_ascend import backends
    from torch_fp8_ascend.runtime import launch_cache

    entry = list(launch_cache.entries.values())[-1]
    gemm, config = entry.work, entry.path.config
    if not hasattr(config, "tile") or gemm.groups:
        return None
    target, count = backends.target_for(torch.device("npu", 0)), config.tile.count(gemm.m, gemm.n)
    return backends.Target.cost(target, config, gemm, count) * gemm.k


def collect(case, shape):
    m, n, k = case.rows or shape[0], *shape[1:]
    given = []  # holding the tensors stops one scratch buffer from taking another's address
    with mock.patch("npu_double.kernels.exact_run", lambda _, **kwargs: given.append(kwargs)):
        function, arguments, *rest = getattr(calls, case.call)(m, n, k, case.variant)
        known = rest[0] if rest else {}
        for record in (given, npu_double.launches, npu_double.vendor_ops):
            record.clear()
        result = function(*arguments)
    vendor_ops = list(npu_double.vendor_ops)
    buffers = [buffer_of(tensor, "input") for tensor in tensors_in(arguments)]
    buffers += [buffer_of(tensor, "output") for tensor in tensors_in(result)]
    pairs = zip(npu_double.launches, given, strict=True)
    launches = [describe(*pair, buffers, known) for pair in pairs]
    return {
        "case": str(case),
        "macs": known.get("macs", m * n * k),
        "planned_cycles": None if known else planned_cycles(),
        "buffers": [{"role": x["role"], "bytes": x["bytes"]} for x in buffers],
        "launches": launches,
        "vendor_ops": vendor_ops,
    }


if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in conftest.py
    output, chip, shape, *names = sys.argv[1:]
    found = []
    for name in names:
        work = WORKS[chip][name]
        with trusting(work.dot_scaled, work.tuned):
            sizes = [int(size) for size in shape.split("x")]
            found += [{"work": name} | collect(case, sizes) for case in work.cases]
    Path(output).write_text(json.dumps(found))
