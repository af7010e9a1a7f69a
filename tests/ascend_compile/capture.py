"""Turns a launch on the NPU double into a job for the compiler."""

import inspect
from pathlib import Path
from unittest import mock

import torch

POINTEES = {
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


def every_option():
    """The double's Triton knows none of Ascend's launch options, but the rig does."""
    return mock.patch("torch_fp8_ascend.backends.ascend.target.known_options", dict)


def job_for(launch, name, native=False):
    """`native` says that the kernel must multiply FP8 on the cube, straight from L1."""
    kernel = launch.kernel
    job = {"name": name, "function": kernel.__name__, "native": native}
    if kernel.__module__.startswith("torch_fp8_ascend."):
        job["module"] = kernel.__module__
        slots = {k: x.fn for k, x in kernel.__globals__.items() if k.isupper() and hasattr(x, "fn")}
        job["parts"] = {name: f"{x.__module__}:{x.__name__}" for name, x in slots.items()}
    else:
        job["source"] = Path(kernel.__globals__["__file__"]).read_text()
    job["signature"], job["constants"], job["samples"] = {}, {}, {}
    parameters = inspect.signature(kernel).parameters
    job["options"] = {name: x for name, x in launch.arguments.items() if name not in parameters}
    for parameter in parameters.values():
        value = launch.arguments[parameter.name]
        if value is None or "constexpr" in str(parameter.annotation):
            job["constants"][parameter.name] = value
        elif isinstance(value, torch.dtype):
            job["signature"][parameter.name] = f"*{POINTEES[value]}"
            job["samples"][parameter.name] = 16  # an address, as the allocator gives it
        elif isinstance(value, float):
            job["signature"][parameter.name] = "fp32"
        else:
            job["signature"][parameter.name] = "i32" if abs(value) < 2**31 else "i64"
            if "module" in job:  # Inductor leaves a dynamic size as it is
                job["samples"][parameter.name] = sample_of(value)
    return job


def sample_of(value):
    """Triton compiles one kernel for 1, another for multiples of 16, and a third for the rest."""
    return 1 if value == 1 else 16 if value % 16 == 0 else 2
