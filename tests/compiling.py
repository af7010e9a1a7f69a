"""torch.compile for the device under test, with Triton kernels even on the CPU."""

import torch

from tests.devices import DEVICE, launches
from torch_fp8_ascend.diagnostics.launches import compile_and_list_launches
from torch_fp8_ascend.patches import inductor_on


def compiled(function, **options):
    torch._dynamo.reset()
    optimised = torch.compile(function, fullgraph=True, **options)

    def run(*args, **kwargs):
        with inductor_on(DEVICE):
            return optimised(*args, **kwargs)

    return run


def run_compiled(function, *args, **options):
    """The result, and each kernel: "template", "eager", or Inductor's "poi", "red", "per"."""
    optimised = compiled(function, **options)
    with launches() as names:
        result = optimised(*args)
    return result, kinds(names)


def kinds(names):
    short = [name.split("_")[1] if name.startswith("triton_") else "eager" for name in names]
    return ["template" if kind == "tem" else kind for kind in short]


def count_launches(function, *args):
    """The result, and how many kernels it takes, vendor and library ones included."""
    torch._dynamo.reset()
    with inductor_on(DEVICE):
        result, names = compile_and_list_launches(function, *args)
    return result, len(names)
