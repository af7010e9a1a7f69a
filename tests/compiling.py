"""torch.compile for the device under test, with Triton kernels even on the CPU."""

import contextlib

import torch

from tests.devices import DEVICE, launches
from torch_fp8_ascend.lowerings.interpreted import interpreted_inductor


def compiled(function, **options):
    torch._dynamo.reset()
    optimised = torch.compile(function, fullgraph=True, **options)

    def run(*args, **kwargs):
        with interpreted_inductor() if DEVICE == "cpu" else contextlib.nullcontext():
            return optimised(*args, **kwargs)

    return run


def run_compiled(function, *args, **options):
    """The result, and each kernel's kind: "template", "eager" or Inductor's "poi", "red", "per"."""
    optimised = compiled(function, **options)
    with launches() as names:
        result = optimised(*args)
    return result, kinds(names)


def kinds(names):
    short = [name.split("_")[1] if name.startswith("triton_") else "eager" for name in names]
    return ["template" if kind == "tem" else kind for kind in short]
