"""Runs a kernel's known-answer test once for each chip and software, and keeps the verdict."""

import contextvars
import functools
import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from torch_fp8_ascend.runtime import environment
from torch_fp8_ascend.runtime.failures import is_refusal, summarise
from torch_fp8_ascend.runtime.store import Store
from torch_fp8_ascend.testing.formats import WrongResult

PASSED = "passed"
CHECK_THREAD = "fp8-self-check"
_IDENTITY = "identity"

_log = logging.getLogger("torch_fp8_ascend")
# Failures that say nothing about the kernel, such as a full disk. The next process tries again.
_unsaved: dict[tuple[Store, str], str] = {}


class SelfCheckError(RuntimeError):
    """A path failed, where no other may take its place."""


class Check(NamedTuple):
    key: str  # the same for every call that runs the same kernel in the same way
    run: Callable[[], None]  # raises WrongResult


def verdict(device: torch.device, check: Check) -> str:
    verdicts = store(device)
    if check.key not in verdicts.entries and (verdicts, check.key) not in _unsaved:
        if device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing():
            raise SelfCheckError(
                "this kernel has not had its self-check, which cannot run while a graph is being "
                "captured: make one warm-up call with the same shapes first"
            )
        # A new thread has none of the caller's modes, autocast, default device or compiler state.
        # It does need the context, where Inductor keeps the settings that torch_npu has made.
        with ThreadPoolExecutor(1, CHECK_THREAD) as thread:
            thread.submit(contextvars.copy_context().run, _judge, device, check).result()
    return _unsaved.get((verdicts, check.key)) or verdicts.entries[check.key]


def _judge(device: torch.device, check: Check) -> None:
    """On a device that has stopped, every path would fail, and be refused in later runs too."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    if not _is_working(device):
        raise SelfCheckError(f"{device} has stopped working after an earlier error")
    found, lasts = _run(check)
    _log.debug("self-check of %s: %s", check.key, found)
    stopped = found != PASSED and not _is_working(device)
    if lasts or stopped:
        store(device).add({check.key: found})
    else:
        _unsaved[store(device), check.key] = found
        # Code that is being compiled now will avoid this kernel, and must not outlive the process.
        store(device).add({_IDENTITY: uuid.uuid4().hex})
    if stopped:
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


def _run(check: Check) -> tuple[str, bool]:
    """The verdict, and whether it would be the same in another process."""
    try:
        check.run()
    except (torch.OutOfMemoryError, MemoryError):
        raise  # the user's own call may need that memory too
    except WrongResult as error:
        return str(error), True
    except Exception as error:
        return summarise(error), is_refusal(error)
    return PASSED, True


@functools.cache
def store(device: torch.device) -> Store:
    return _store_for(tuple(environment.versions(device).items()))


@functools.cache
def _store_for(versions: tuple[tuple[str, object], ...]) -> Store:
    return Store("verdicts", dict(versions))


def stored_failures(device: torch.device) -> dict[str, str]:
    entries = store(device).entries
    return {key: found for key, found in entries.items() if found != PASSED and key != _IDENTITY}


def clear(device: torch.device) -> None:
    """The identity goes too, or Inductor would serve code that avoids the failed kernels."""
    store(device).path.unlink(missing_ok=True)
    store(device).entries.clear()


def cache_key(device: torch.device) -> object:
    """Compiled code holds only with the verdicts that it was made under.

    A pass that comes later changes no earlier choice, so the file's identity stands for them all.
    """
    verdicts = store(device)
    if _IDENTITY not in verdicts.entries:
        verdicts.add({_IDENTITY: uuid.uuid4().hex}, replace=False)
    failures = stored_failures(device), {key: found for (_, key), found in _unsaved.items()}
    return verdicts.entries[_IDENTITY], [sorted(x.items()) for x in failures]
