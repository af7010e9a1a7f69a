"""The list of `doctor`'s probes, and a child process to run each one in."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

import torch

from torch_fp8_ascend import switch
from torch_fp8_ascend.cli.devices import open_device
from torch_fp8_ascend.cli.probe_data import WrongResult
from torch_fp8_ascend.ops.record import record
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES, FP8_DTYPES
from torch_fp8_ascend.targets import environment
from torch_fp8_ascend.targets.trust import summarise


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
    """Children are forked from a server that has imported torch but never opened a device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch:
        child = context.Process(target=_report, args=(sender, scratch, function, *args))
        child.start()
        sender.close()
        try:
            return (
                receiver.recv() if receiver.poll(seconds) else Outcome("timeout", f"{seconds:g} s")
            )
        except EOFError:
            child.join()
            return Outcome("crash", f"exit code {child.exitcode}")
        finally:
            child.kill()
            child.join()


def _report(sender: Connection, scratch: str, function: Callable[..., Outcome], *args: Any) -> None:
    with open(os.devnull, "w") as nowhere:  # what libraries print has paths in it
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    os.environ["XDG_CACHE_HOME"] = scratch  # so every self-check runs anew
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # workers would outlive a killed child
    torch.manual_seed(0)
    try:
        outcome = function(*args)
    except WrongResult as error:
        outcome = Outcome("wrong", str(error))
    except Exception as error:
        outcome = Outcome("error", summarise(error))
    sender.send(outcome)


def find_versions(device_type: str) -> Outcome:
    return Outcome("ok", value=environment.versions(open_device(device_type)))


def run_stock(device_type: str, probe: Probe) -> Outcome:
    switch.disable(device_type)
    if device_type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    _call("our" if probe.function == "plain_call" else "stock", probe, torch.device(device_type))
    return Outcome("ok")


def run_ours(device_type: str, probe: Probe) -> Outcome:
    if probe.function == "task_queue" and not environment.is_interpreted():
        os.environ["TASK_QUEUE_ENABLE"] = "1"
    with record() as notes:
        _call("our", probe, open_device(device_type))
    # Only a path that is not the first says why it was taken.
    detours = (
        f"{x.path}: {x.reason}" for x in notes if x.path == "vendor" or "because" in x.reason
    )
    return Outcome("ok", next(detours, ""))


def _call(side: str, probe: Probe, device: torch.device) -> None:
    module = importlib.import_module(f"torch_fp8_ascend.cli.{side}_probes")  # one imports Triton
    getattr(module, probe.function)(device, *probe.dtypes)
