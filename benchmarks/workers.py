"""Runs jobs in processes that compile side by side, and take turns on the card.

A process holds a lock whenever it may use the card, so each side is tuned and timed alone.
"""

import fcntl
import multiprocessing
import random
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import IO, Any

import torch

from benchmarks import timing
from benchmarks.results import Result

Job = Callable[[], Iterable[Result]]
_lock: IO[str] | None = None


def run(jobs: Mapping[str, Job], count: int) -> Iterator[tuple[str, list[Result]]]:
    """A job that fails prints why, and gives no result."""
    if count == 1:
        yield from ((name, _attempt(job)) for name, job in jobs.items())
        return
    names = random.Random(0).sample(list(jobs), len(jobs))  # some mostly compile, and some time
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.NamedTemporaryFile() as lock,
        ProcessPoolExecutor(count, context, _start, (lock.name,)) as pool,
    ):
        futures = {pool.submit(_attempt, jobs[name]): name for name in names}
        yield from ((futures[x], x.result()) for x in as_completed(futures))


def forget_compiled_code() -> None:
    """This also drops Dynamo's callbacks."""
    torch.compiler.reset()
    if _lock:
        torch._dynamo.on_compile_start(lambda x: _release() if _is_compiling(x) else None)
        torch._dynamo.on_compile_end(lambda x: _acquire() if _is_compiling(x) else None)


def _is_compiling(event: Any) -> bool:
    return event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD")


def _attempt(job: Job) -> list[Result]:
    _acquire()
    try:
        torch.manual_seed(0)
        return list(job())
    except Exception:
        traceback.print_exc()
        return []
    finally:
        timing.forget_graphs()
        _release()


def _start(path: str) -> None:
    global _lock
    from torch._inductor.select_algorithm import AlgorithmSelectorCache as Autotuner
    from triton import JITFunction

    _lock = open(path)  # noqa: SIM115
    search, compile_kernel = Autotuner.benchmark_in_current_process, JITFunction._do_compile

    def search_alone(_: type, *args: Any, **kwargs: Any) -> Any:
        _acquire()
        try:
            return search(*args, **kwargs)
        finally:
            _release()

    def compile_meanwhile(*args: Any) -> Any:
        _release()
        try:
            kernel = compile_kernel(*args)
            kernel._init_handles()  # this builds its launcher
            return kernel
        finally:
            _acquire()

    Autotuner.benchmark_in_current_process = classmethod(search_alone)  # type: ignore[assignment]
    JITFunction._do_compile = compile_meanwhile


def _acquire() -> None:
    if _lock:
        fcntl.flock(_lock, fcntl.LOCK_EX)


def _release() -> None:
    if _lock:
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        fcntl.flock(_lock, fcntl.LOCK_UN)
