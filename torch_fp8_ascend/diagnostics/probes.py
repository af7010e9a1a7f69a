"""The list of `doctor`'s probes, and a child process to run each one in."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from torch_fp8_ascend import switch
from torch_fp8_ascend.backends.interpreter import is_interpreted
from torch_fp8_ascend.diagnostics import our_probes
from torch_fp8_ascend.diagnostics.devices import open_device
from torch_fp8_ascend.diagnostics.processes import Child, ChildEnded
from torch_fp8_ascend.runtime import environment, verdicts
from torch_fp8_ascend.runtime.failures import summarise
from torch_fp8_ascend.runtime.record import record
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES, FP8_DTYPES
from torch_fp8_ascend.testing.formats import WrongResult


class Probe(NamedTuple):
    name: str
    function: str  # in our_probes, and in stock_probes unless stock has nothing like it
    dtypes: tuple[torch.dtype, ...] = ()
    has_stock: bool = True


class Outcome(NamedTuple):
    status: Literal["ok", "wrong", "error", "crash", "timeout"]
    detail: str = ""
    value: Any = None


class Row(NamedTuple):
    probe: Probe
    stock: Outcome | None
    ours: Outcome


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
    *(Probe(name.replace("_", " "), name, has_stock=False) for name in our_probes.OURS_ALONE),
)


def run(probe: Probe, device_type: str, seconds: float) -> Row:
    stock = in_child(seconds, _run_stock, device_type, probe) if probe.has_stock else None
    with tempfile.TemporaryDirectory() as cache:  # so every self-check runs anew
        return Row(probe, stock, in_child(seconds, _run_ours, device_type, probe, cache))


def in_child(seconds: float, function: Callable[..., Outcome], *args: Any) -> Outcome:
    child = Child()
    try:
        return child.call(seconds, _report, function, *args)
    except (TimeoutError, ChildEnded) as error:
        return Outcome("crash" if isinstance(error, ChildEnded) else "timeout", str(error))
    finally:
        child.close(patience=1)  # a killed one leaks Inductor's semaphore, and Python warns


def _report(function: Callable[..., Outcome], *args: Any) -> Outcome:
    with open(os.devnull, "w") as nowhere:  # what libraries print has paths in it
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    try:
        return function(*args)
    except WrongResult as error:
        return Outcome("wrong", str(error))
    except Exception as error:
        return Outcome("error", summarise(error))


def survey(device_type: str, clear_failures: bool) -> Outcome:
    """The versions, and the failures that the user's own runs have stored under them."""
    device = open_device(device_type)
    if clear_failures:
        verdicts.clear(device)
    return Outcome("ok", value=(environment.versions(device), verdicts.stored_failures(device)))


def _run_stock(device_type: str, probe: Probe) -> Outcome:
    switch.disable(device_type)
    if device_type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    from torch_fp8_ascend.diagnostics import stock_probes  # imports Triton

    module = our_probes if probe.function == "plain_call" else stock_probes
    getattr(module, probe.function)(torch.device(device_type), *probe.dtypes)
    return Outcome("ok")


def _run_ours(device_type: str, probe: Probe, cache: str) -> Outcome:
    os.environ["XDG_CACHE_HOME"] = cache
    if probe.function == "task_queue" and not is_interpreted():
        os.environ["TASK_QUEUE_ENABLE"] = "1"
    function = getattr(our_probes, probe.function, partial(our_probes.drawn, probe.function))
    with record() as notes:
        function(open_device(device_type), *probe.dtypes)
    # Only a path that is not the first says why it was taken.
    detours = (x for x in notes if x.path == "vendor" or "because" in x.reason)
    return Outcome("ok", next((f"{x.path}: {x.reason}" for x in detours), ""))
