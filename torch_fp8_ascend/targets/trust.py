"""Uses a path only once it has passed a known-answer test on this chip and this software."""

import contextvars
import functools
import logging
import uuid
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from torch_fp8_ascend.targets import environment
from torch_fp8_ascend.targets.paths import Config, Path
from torch_fp8_ascend.targets.store import Store
from torch_fp8_ascend.targets.target import Target

PASSED = "passed"
CHECK_THREAD = "fp8-self-check"
_IDENTITY = "identity"

_log = logging.getLogger("torch_fp8_ascend")
_warned: set[tuple[str, str]] = set()


class SelfCheckError(RuntimeError):
    """A path failed its check, where no other may take its place."""


class Check(NamedTuple):
    key: str  # the same for every call that runs the same kernel
    run: Callable[[], str | None]  # gives what was wrong


def first_trusted(
    target: Target,
    device: torch.device,
    what: str,
    paths: Iterable[Path[Config]],
    check_for: Callable[[Path[Config]], Check],
    strict: bool,
) -> Path[Config]:
    """The last path holds no kernel of ours, and needs no check."""
    first_failure = ""
    for path in paths:
        if path.kind not in ("triton", "vendor") or not target.self_check:
            break  # before `check_for`, which takes longer than a launch
        if (found := verdict(device, check_for(path))) == PASSED:
            break
        first_failure = first_failure or f"{path.name} failed its self-check: {found}"
        if strict:
            raise SelfCheckError(f"{what} on {device}: {first_failure} (TORCH_FP8_ASCEND_STRICT=1)")
    if not first_failure:
        return path
    if (fallback := (what, path.name.split()[0])) not in _warned:
        _warned.add(fallback)
        warnings.warn(
            f"torch_fp8_ascend: {what} on {device} uses {path.name}, because {first_failure}. "
            f"Results are right but may be slower. See `python -m torch_fp8_ascend doctor`; "
            f"delete {store(device).path} to check again.",
            stacklevel=2,
        )
    return replace(path, reason=f"{path.reason}, because {first_failure}")


def is_trusted(target: Target, device: torch.device, check: Check) -> bool:
    return not target.self_check or verdict(device, check) == PASSED


def verdict(device: torch.device, check: Check) -> str:
    verdicts = store(device)
    if check.key not in verdicts.entries:
        if device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing():
            raise SelfCheckError(
                "this kernel has not had its self-check, which cannot run while a graph is being "
                "captured: make one warm-up call with the same shapes first"
            )
        # A new thread has none of the caller's modes, autocast, default device or compiler state.
        # It does need the context, where Inductor keeps the settings that torch_npu has made.
        with ThreadPoolExecutor(1, CHECK_THREAD) as thread:
            thread.submit(contextvars.copy_context().run, _judge, device, check).result()
    return verdicts.entries[check.key]


def _judge(device: torch.device, check: Check) -> None:
    """On a device that has stopped, every path would fail, and be refused in later runs too."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    if not _is_working(device):
        raise SelfCheckError(f"{device} has stopped working after an earlier error")
    found = _run(check)
    _log.debug("self-check of %s: %s", check.key, found)
    store(device).add({check.key: found})
    if found != PASSED and not _is_working(device):
        raise SelfCheckError(
            f"{device} stopped working in a kernel's self-check ({found}). "
            "Start the program again: that kernel will be passed over"
        )


def _is_working(device: torch.device) -> bool:
    """torch_npu's task queue raises once for a failed launch, then drops every op in silence."""
    token = uuid.uuid4().int % 2**24  # which no stale buffer holds
    try:
        return torch.full((1,), token, dtype=torch.int32, device=device).item() == token
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False


def _run(check: Check) -> str:
    try:
        return check.run() or PASSED
    except (torch.OutOfMemoryError, MemoryError):
        raise  # that says nothing about the path
    except Exception as error:
        return summarise(error)


def summarise(error: BaseException) -> str:
    """Triton wraps the cause in the source of each calling function."""
    while error.__cause__:
        error = error.__cause__
    words = str(error).split()
    kept = words if len(words) <= 50 else [*words[:20], "...", *words[-30:]]
    return f"{type(error).__name__}: {' '.join(kept)}"


@functools.cache
def store(device: torch.device) -> Store:
    return _store_for(tuple(environment.versions(device).items()))


@functools.cache
def _store_for(versions: tuple[tuple[str, object], ...]) -> Store:
    return Store("verdicts", dict(versions))


def cache_key(device: torch.device) -> object:
    """Compiled code holds only with the verdicts that it was made under.

    A pass that comes later changes no earlier choice, so the file's identity stands for them all.
    """
    verdicts = store(device)
    if _IDENTITY not in verdicts.entries:
        verdicts.add({_IDENTITY: uuid.uuid4().hex}, replace=False)
    return sorted(item for item in verdicts.entries.items() if item[1] != PASSED)
