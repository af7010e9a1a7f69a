"""A compiled `F.scaled_mm` copies its operands to the CPU and runs there. Exits with 1 if so."""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

a = torch.ones(16, 32).to(torch.float8_e4m3fn).to("npu")
scale = torch.tensor([[0.5]]).to("npu")


def product(a: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return F.scaled_mm(a, a.t(), scale, F.ScalingType.TensorWise, scale, F.ScalingType.TensorWise)


def leaves_the_npu(name: str, function: Callable[..., torch.Tensor]) -> bool:
    function(a, scale)  # compiles
    with torch.autograd.profiler.profile() as profile:
        out = function(a, scale)
    # The CPU fallback fetches its arguments with this op.
    left = any(event.name == "aten::_to_cpu" for event in profile.function_events)
    print(f"{name}: {out.cpu().unique().tolist()} on the {'CPU' if left else 'NPU'}")
    return left


if leaves_the_npu("eager", product) | leaves_the_npu("compiled", torch.compile(product)):
    sys.exit("DEFECT: the GEMM ran on the CPU")
