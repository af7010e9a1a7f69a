"""Runs the parts of the checks, each seeded alone, in processes that a failure may cost."""

import multiprocessing
import os
import random
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend.cli.devices import open_device
from torch_fp8_ascend.cli.probe_data import WrongResult
from torch_fp8_ascend.cli.stress import huge, ragged, random_calls, sustained
from torch_fp8_ascend.cli.stress.case import Counts, Part, Run
from torch_fp8_ascend.targets.trust import summarise

# Those with the longest parts come first, so that the processes end together.
CHECKS: dict[str, Callable[[Counts], list[Part]]] = {
    "huge": huge.parts,
    "ragged": ragged.parts,
    "leaks": sustained.leak_parts,
    "threads": sustained.thread_parts,
    "repeats": sustained.repeat_parts,
    "random": random_calls.parts,
}


class Task(NamedTuple):
    check: str
    part: int
    device_type: str
    seed: int
    counts: Counts


class Outcome(NamedTuple):
    calls: int = 0
    seconds: float = 0.0
    failure: str = ""


def perform(task: Task) -> Outcome:
    started, rng = time.monotonic(), random.Random(f"{task.seed} {task.check} {task.part}")
    run = Run(open_device(task.device_type), rng, task.counts)
    torch.default_generator.manual_seed(rng.getrandbits(63))
    try:
        calls = CHECKS[task.check](task.counts)[task.part](run)
        if task.check == "huge" and run.device.type != "cpu":
            torch.get_device_module(run.device).empty_cache()
    except WrongResult as error:
        return Outcome(failure=f"{error}\nin {run.doing}")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-5:]
        where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return Outcome(failure=f"{summarise(error)}\nat {where}\nin {run.doing}")
    return Outcome(calls, time.monotonic() - started)


class Worker:
    """One process at a time. A device may be unusable after a failure, so that ends the process."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._child: Any = None

    def perform(self, task: Task) -> Outcome:
        if self._child is None:
            # Children are forked from a server that has imported torch but never opened a device.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__name__])
            self._pipe, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(theirs,), daemon=True)
            child.start()
            self._child = child
            theirs.close()
        try:
            self._pipe.send(task)
            late = Outcome(failure=f"no result in {self._timeout:g} s")
            outcome = self._pipe.recv() if self._pipe.poll(self._timeout) else late
        except (EOFError, ConnectionError):
            self._child.join()
            outcome = Outcome(failure=f"the process ended with exit code {self._child.exitcode}")
        if outcome.failure:
            self.close(patience=0)
        return outcome

    def close(self, patience: float = 30) -> None:
        """A memory checker reports on a process as it exits, so a sound one is not killed."""
        if self._child is not None:
            self._pipe.close()
            self._child.join(patience)
            self._child.kill()
            self._child.join()
            self._child = None


def _serve(pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # workers would outlive a killed child
    torch.set_num_threads(1)
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        pipe.send(perform(task))
