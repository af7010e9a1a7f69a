"""Times one call, or one rate of the chip. Each function here runs in a child process."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.interpreter import is_interpreted
from torch_fp8_ascend.diagnostics import timing
from torch_fp8_ascend.diagnostics.benchmark.calls import SIZE, WORKS
from torch_fp8_ascend.diagnostics.devices import open_device
from torch_fp8_ascend.diagnostics.probes import Outcome
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.runtime.record import Record, record

_INTERPRETED_SIZE = 128
_LAUNCHES = 64


class Chip(NamedTuple):
    name: str
    cores: int
    is_interpreted: bool
    copy_gb_per_s: float  # read and written, by torch's own copy
    launch_us: float


class Times(NamedTuple):
    """In microseconds."""

    path: str
    ours: float
    vendor: float | None = None  # its FP8 kernel, if it has one for this call
    bf16: float | None = None  # torch's own GEMM of that shape


def path_of(notes: list[Record]) -> str:
    """A bound holds only for the path that it was worked out for."""
    return ", ".join(filter(None, (notes[0].tile, notes[0].reason)))


def chip(device_type: str, cache: str) -> Outcome:
    device = _open(device_type, cache)
    target = backends.require_target(device)
    length = _INTERPRETED_SIZE if is_interpreted() else int(timing.ROTATED_BYTES) // 2
    buffers = [torch.ones(length, dtype=torch.bfloat16, device=device) for _ in range(4)]
    pairs = [buffers[:2], buffers[2:]]
    (copy,) = timing.race(device, {"copy": lambda pair: pair[0].copy_(pair[1])}, pairs).values()
    tiny = partial(quantize, recipe="rowwise")
    rows = [buffers[0][:64].view(2, 32)] * _LAUNCHES
    (launch,) = timing.race(device, {"launch": tiny}, rows).values()
    rate = 2 * buffers[0].nbytes / copy / 1e3
    return Outcome("ok", value=Chip(target.name, target.cores, is_interpreted(), rate, launch))


def work(device_type: str, cache: str, name: str) -> Outcome:
    device, chosen = _open(device_type, cache), WORKS[name]
    size = _INTERPRETED_SIZE if is_interpreted() else SIZE
    copies = range(1 if is_interpreted() else timing.copies_to_rotate(size * size))
    wide = [chosen.operands(partial(torch.randn, device=device), size) for _ in copies]
    calls = [chosen.bind(*operands) for operands in wide]
    kept = []  # so that each result has memory of its own, and none stays in L2

    def run(backend: str, copy: int) -> None:
        os.environ["TORCH_FP8_ASCEND_BACKEND"] = backend
        function, arguments = calls[copy]
        kept.append(function(*arguments))

    def notes_of(backend: str) -> list[Record]:
        with record() as notes:
            run(backend, 0)
        return notes

    rivals: dict[str, Callable[[int], Any]] = {"ours": partial(run, "triton")}
    if notes_of("vendor")[0].path == "vendor":
        rivals["vendor"] = partial(run, "vendor")
    if chosen.is_gemm:
        rivals["bf16"] = lambda copy: kept.append(torch.nn.functional.linear(*wide[copy]))
    path = path_of(notes_of("triton"))
    return Outcome("ok", value=Times(path, **timing.race(device, rivals, copies)))


def _open(device_type: str, cache: str) -> torch.device:
    os.environ["XDG_CACHE_HOME"] = cache  # the bounds are for tiles that no tuning file chose
    if os.environ.get("TASK_QUEUE_ENABLE") == "2":  # under which torch_npu captures no graph
        os.environ["TASK_QUEUE_ENABLE"] = "1"
    return open_device(device_type)
