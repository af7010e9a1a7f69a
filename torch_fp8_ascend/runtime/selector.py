"""The one selector: a call takes the first path that passes its self-check and compiles."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch

from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.runtime import verdicts
from torch_fp8_ascend.runtime.failures import is_refusal, summarise
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.settings import Settings, settings
from torch_fp8_ascend.runtime.verdicts import Check, SelfCheckError

T = TypeVar("T")

# A self-check has sizes of its own, so a kernel can pass it and then be refused at the user's.
_refused: dict[tuple[Hashable, Path], str] = {}
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Work:
    """A kind of call: eager or compiled, a GEMM or a conversion."""

    what: ClassVar[str]  # its name in a warning
    target: Target
    device: torch.device

    def paths(self, chosen: Settings) -> Iterable[Path]:
        """In order of preference. The last holds no kernel of ours, and needs no check."""
        raise NotImplementedError

    def check(self, path: Path) -> Check:
        raise NotImplementedError

    def kernel_key(self) -> Hashable:
        """The same for calls that compile the same kernel on any one path."""
        return self


def select(work: Work) -> Path:
    return _select(work, settings())


def run(work: Work, attempt: Callable[[Path], T]) -> tuple[Path, T]:
    """A kernel compiles before it writes, so after a refusal the next path can start afresh."""
    while True:
        path = select(work)
        try:
            result = attempt(path)
        except Exception as error:
            if path.config is None or not is_refusal(error):
                raise
            refuse(work, path, error)
        else:
            report_fallback(work, path.name, path.cause)
            return path, result


def refuse(work: Work, path: Path, error: BaseException) -> None:
    _refused[work.kernel_key(), path] = f"did not compile at this call's sizes: {summarise(error)}"
    _select.cache_clear()


def failure(work: Work, path: Path) -> str | None:
    """Why this path cannot serve, if it cannot."""
    if refusal := _refused.get((work.kernel_key(), path)):
        return refusal
    if path.kind not in ("triton", "vendor") or not work.target.self_check:
        return None
    found = verdicts.verdict(work.device, work.check(path))
    return None if found == verdicts.PASSED else f"failed its self-check: {found}"


def report_fallback(work: Work, instead: str, cause: str) -> None:
    """Warns once for each kind of work and fallback, or raises if the settings are strict."""
    if not cause:
        return
    if settings().strict:
        raise SelfCheckError(f"{work.what} on {work.device}: {cause} (TORCH_FP8_ASCEND_STRICT=1)")
    if (fallback := (work.what, instead.split()[0])) not in _warned:
        _warned.add(fallback)
        warnings.warn(
            f"torch_fp8_ascend: {work.what} on {work.device} uses {instead}, because {cause}. "
            "Results are right but may be slower. See `python -m torch_fp8_ascend doctor`.",
            stacklevel=2,
        )


@functools.lru_cache(maxsize=2**13)
def _select(work: Work, chosen: Settings) -> Path:
    cause = ""
    for path in work.paths(chosen):
        if (found := failure(work, path)) is None:
            break
        cause = cause or f"{path.name} {found}"
        if chosen.strict:
            report_fallback(work, "", cause)
    return replace(path, reason=f"{path.reason}, because {cause}", cause=cause) if cause else path
