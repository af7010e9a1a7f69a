"""Makes the package launch every kernel that it ships for the 950, and saves each as a job.

Runs on the NPU double: shipped.py OUTPUT.json
"""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import npu_double
import torch

from tests import epilogues
from tests.ascend_compile.capture import job_for
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, gemm_inputs, randn, scale
from torch_fp8_ascend import targets

TARGET = targets.target_for(torch.device("npu", 0))
BY_ROW = ("row_contiguous", "row_contiguous")


def gemm_variants(k):
    """Between them, each value of each switch, and the pairs that take most memory."""
    size = 40, 48, k
    a, b, *rowwise = gemm_inputs(*size)
    bias = randn(48)
    far = torch.empty(2**31 + 2**28, dtype=torch.uint8, device="npu").view(E4M3)
    return {
        "tensorwise": (a, b, scale(), scale(), None, None, FP16),
        "rowwise, bias": (a, b, *rowwise, bias.bfloat16(), None, BF16),
        "fp32 out": (a, b, *rowwise, bias, None, FP32),
        "e5m2, fp8 out": (*gemm_inputs(*size, (E5M2, E5M2)), bias, scale(), E4M3),
        "transposed": (*gemm_inputs(*size, layouts=BY_ROW), bias, None, BF16),
        "long offsets": (
            far.as_strided(a.shape, (2**26 - 2**23, 1)),
            b,
            *rowwise,
            None,
            None,
            E5M2,
        ),
        "mixed": (*gemm_inputs(*size, (E4M3, E5M2)), bias, None, FP32),
        "mixed, transposed": (*gemm_inputs(*size, (E5M2, E4M3), BY_ROW), bias, None, BF16),
    }


@contextlib.contextmanager
def choosing(index):
    """Forces one tile of those that a call may take. Yields the list of them, once known."""
    offered = []

    def tiles(needs):
        offered[:] = TARGET.tiles(needs)
        return [offered[index]]

    with mock.patch.object(
        targets, "target_for", lambda _: dataclasses.replace(TARGET, tiles=tiles)
    ):
        yield offered


def launch_at_tile(index, function, *args, compile=None):
    """The first kernel that a call launches, and the tiles that it could have taken."""
    npu_double.launches.clear()
    torch._dynamo.reset()
    with choosing(index) as offered, torch._inductor.config.patch(force_disable_caches=True):
        (function if compile is None else torch.compile(function, fullgraph=True, **compile))(*args)
    return npu_double.launches[0], offered


def at_every_tile(name, native, function, *args, **options):
    index, offered = 0, [None]
    while index < len(offered):
        launch, offered = launch_at_tile(index, function, *args, **options)
        yield job_for(launch, f"{name}, {offered[index]}", native)
        index += 1


def at_largest_tile(name, native, function, *args, **options):
    launch, offered = launch_at_tile(-1, function, *args, compile=options)
    return job_for(launch, f"{name}, {offered[-1]}", native)


def gemm_then(epilogue):
    return lambda call, x: epilogue(torch._scaled_mm(*call), x)


def jobs():
    variants, x = gemm_variants(k=1100), epilogues.operands(40, 48)
    plain, fullest = gemm_then(lambda y, x: y), gemm_then(epilogues.FUSED["as much as fits"])
    for name, call in variants.items():
        native = call[0].dtype == call[1].dtype
        yield from at_every_tile(f"eager {name}", native, torch._scaled_mm, *call)
        yield at_largest_tile(f"template {name}", native, plain, call, x)
        yield at_largest_tile(f"template {name} + as much as fits", native, fullest, call, x)
    for name, call in gemm_variants(k=80).items():  # with no loop left, memory is planned anew
        native = call[0].dtype == call[1].dtype
        yield at_largest_tile(f"template {name}, one K step", native, plain, call, x)
        yield at_largest_tile(f"template {name}, one K step + as much", native, fullest, call, x)
    mixed = gemm_variants(k=80)["mixed, transposed"]
    yield from at_every_tile(
        "template mixed + as much as fits", False, fullest, mixed, x, compile={}
    )
    usual = variants["rowwise, bias"]
    yield from at_every_tile("template + as much as fits", True, fullest, usual, x, compile={})
    yield at_largest_tile("template, dynamic sizes", True, fullest, usual, x, dynamic=True)
    for name, epilogue in (epilogues.FUSED | epilogues.UNFUSED_ON_ASCEND).items():
        kind = "+" if name in epilogues.FUSED else "before"
        yield at_largest_tile(f"template {kind} {name}", True, gemm_then(epilogue), usual, x)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(list(jobs())))
