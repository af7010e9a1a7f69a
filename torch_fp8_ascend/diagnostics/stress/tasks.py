"""Runs the parts of the checks, each seeded alone, in processes that a failure may cost."""

import os
import random
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from torch_fp8_ascend.diagnostics.devices import open_device
from torch_fp8_ascend.diagnostics.processes import Child, ChildEnded
from torch_fp8_ascend.diagnostics.stress import experts, huge, ragged, random_calls, sustained
from torch_fp8_ascend.diagnostics.stress.common import Counts, Part, Run
from torch_fp8_ascend.runtime.failures import summarise
from torch_fp8_ascend.testing.formats import WrongResult

# Those with the longest parts come first, so that the processes end together.
CHECKS: dict[str, Callable[[Counts], list[Part]]] = {
    "huge": huge.parts,
    "ragged": ragged.parts,
    "leaks": sustained.leak_parts,
    "threads": sustained.thread_parts,
    "repeats": sustained.repeat_parts,
    "experts": experts.parts,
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
    os.environ["TORCH_FP8_ASCEND_BACKEND"] = "triton"  # it is our kernels that are on trial
    started, rng = time.monotonic(), random.Random(f"{task.seed} {task.check} {task.part}")
    run = Run(open_device(task.device_type), rng, task.counts)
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


def perform_all(
    tasks: list[Task], jobs: int, timeout: float, done: Callable[[Task, Outcome], None]
) -> None:
    """With no jobs, in this process."""
    # The huge parts follow each other in one process, so that they never add up in memory.
    huge = [task for task in tasks if task.check == "huge"]
    batches = iter([huge, *([task] for task in tasks if task.check != "huge")])
    stopped = threading.Event()

    def work(_: int) -> None:
        child = None
        for task in (task for batch in batches for task in batch if not stopped.is_set()):
            try:
                outcome = (child := child or Child()).call(timeout, perform, task)
            except (TimeoutError, ChildEnded) as error:
                outcome = Outcome(failure=f"the process ended: {error}")
            done(task, outcome)
            if child and outcome.failure:  # the device may be unusable now
                child.close()
                child = None
        if child:  # a memory checker reports on a process as it exits, so a sound one is not killed
            child.close(patience=30)

    for task in tasks * (jobs == 0):
        done(task, perform(task))
    with ThreadPoolExecutor(max(jobs, 1)) as threads:
        try:
            list(threads.map(work, range(jobs)))
        finally:  # on Ctrl-C too
            stopped.set()
