"""The list of `doctor`'s probes, and a child process to run each one in."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torch_fp8_ascend import switch
from torch_fp8_ascend.backends.interpreter import is_interpreted
from torch_fp8_ascend.diagnostics import our_probes
from torch_fp8_ascend.diagnostics.devices import open_device
from torch_fp8_ascend.diagnostics.processes import Child, ChildEnded
from torch_fp8_ascend.runtime import environment
from torch_fp8_ascend.runtime.failures import summarise
from torch_fp8_ascend.runtime.record import record
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES, FP8_DTYPES
from torch_fp8_ascend.testing.formats import WrongResult


@dataclass(frozen=True)
class Probe:
    name: str
    function: str  # in our_probes, and in stock_probes unless stock has nothing like it
    dtypes: tuple[torch.dtype, ...] = ()
    has_stock: bool = True


@dataclass
class Outcome:
    status: Literal["ok", "wrong", "error", "crash", "timeout"]
    detail: str = ""
    value: Any = None


PROBES = (
    Probe("environment", "environment"),
    *(
        Probe(f"{FORMAT_NAMES[dtype]} {step}", step.replace(" ", "_"), (dtype,))
        for dtype in FP8_DTYPES
        for step in ("tensor", "copy", "cast round trip", "pointwise", "amax")
    ),
    *(
        Probe(f"dot {FORMAT_NAMES[a]} x {FORMAT_NAMES[b]}", "dot", (a, b))
        for a, b in (*zip(FP8_DTYPES, FP8_DTYPES, strict=True), FP8_DTYPES)
    ),
    *(Probe(f"dot_scaled {FORMAT_NAMES[dtype]}", "dot_scaled", (dtype,)) for dtype in FP8_DTYPES),
    Probe("torch._scaled_mm", "plain_call"),
    *(
        Probe(name, name.replace(" ", "_"), has_stock=False)
        for name in (
            "large",
            "split sum",
            "block scales",
            "fp4",
            "grouped",
            "compiled",
            "task queue",
        )
    ),
)


def in_child(seconds: float, function: Callable[..., Outcome], *args: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Child()) as child:
        try:
            return child.call(seconds, _report, scratch, function, *args)
        except (TimeoutError, ChildEnded) as error:
            return Outcome("crash" if isinstance(error, ChildEnded) else "timeout", str(error))


def _report(scratch: str, function: Callable[..., Outcome], *args: Any) -> Outcome:
    with open(os.devnull, "w") as nowhere:  # what libraries print has paths in it
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    os.environ["XDG_CACHE_HOME"] = scratch  # so every self-check runs anew
    try:
        return function(*args)
    except WrongResult as error:
        return Outcome("wrong", str(error))
    except Exception as error:
        return Outcome("error", summarise(error))


def find_versions(device_type: str) -> Outcome:
    return Outcome("ok", value=environment.versions(open_device(device_type)))


def run_stock(device_type: str, probe: Probe) -> Outcome:
    switch.disable(device_type)
    if device_type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    from torch_fp8_ascend.diagnostics import stock_probes  # imports Triton

    module = our_probes if probe.function == "plain_call" else stock_probes
    getattr(module, probe.function)(torch.device(device_type), *probe.dtypes)
    return Outcome("ok")


def run_ours(device_type: str, probe: Probe) -> Outcome:
    if probe.function == "task_queue" and not is_interpreted():
        os.environ["TASK_QUEUE_ENABLE"] = "1"
    with record() as notes:
        our_probes.run(probe.function, open_device(device_type), *probe.dtypes)
    # Only a path that is not the first says why it was taken.
    detours = (
        f"{x.path}: {x.reason}" for x in notes if x.path == "vendor" or "because" in x.reason
    )
    return Outcome("ok", next(detours, ""))
