"""Runs jobs in processes that compile side by side, and take turns on the card.

A process holds a lock whenever it may use the card, so each side is tuned and timed alone.
"""

import contextlib
import fcntl
import multiprocessing
import queue
import random
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import IO, Any

import torch

import torch_fp8_ascend as fp8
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
    context, idle = multiprocessing.get_context("spawn"), queue.SimpleQueue[Any]()

    def new_worker() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, context, _start, (lock.name,))

    def in_a_worker(name: str) -> tuple[str, list[Result]]:
        worker, found = idle.get(), []
        with contextlib.suppress(BrokenProcessPool):
            found = worker.submit(_attempt, jobs[name]).result()
        if not found:  # a fault on the card leaves its process unusable
            worker.shutdown()
        idle.put(worker if found else new_worker())
        return name, found

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(count) as threads:
        for _ in range(count):
            idle.put(new_worker())
        yield from (x.result() for x in as_completed(threads.submit(in_a_worker, x) for x in names))
        list(threads.map(lambda _: idle.get().shutdown(), range(count)))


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
        found = list(job())
        timing.forget_graphs()
        _release()
    except Exception:  # its process then ends, which frees the lock
        traceback.print_exc()
        return []
    return found


def _start(path: str) -> None:
    global _lock
    from torch._inductor.select_algorithm import AlgorithmSelectorCache as Autotuner
    from triton import JITFunction

    _lock = open(path)  # noqa: SIM115
    fcntl.flock(_lock, fcntl.LOCK_SH)  # this takes seconds, so all the processes do it at once
    _load_libraries()
    fcntl.flock(_lock, fcntl.LOCK_UN)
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


def _load_libraries() -> None:
    x = torch.randn(128, 128, device=timing.accelerator()).bfloat16()
    data, scale = fp8.quantize(x @ x, "rowwise")
    for part in scale, scale[:1]:
        torch._scaled_mm(data, data.t(), part, part.t(), out_dtype=x.dtype)
    torch.testing.assert_close(torch.compile(torch.neg)(x), -x)
    torch.compiler.reset()


def _acquire() -> None:
    if _lock:
        fcntl.flock(_lock, fcntl.LOCK_EX)


def _release() -> None:
    if _lock:
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        fcntl.flock(_lock, fcntl.LOCK_UN)
