"""Compiles a graph again when the compiler refuses one of our templates at the user's sizes.

The template first loses its epilogue. If it had none, the selector takes the next path.
"""

import contextlib
import contextvars
import copy
import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.codecache import CodeCacheFuture

from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import selector
from torch_fp8_ascend.runtime.failures import is_refusal, summarise
from torch_fp8_ascend.runtime.paths import Path

_OF_THIS_PROCESS = Target, torch.device, selector.Work


@dataclass(frozen=True)
class Choice:
    """What the selector gave one call of a graph."""

    work: Any
    path: Path

    @functools.cached_property
    def token(self) -> str:
        """It stands in the source of the choice's kernels, and is the same in every process."""
        facts = [x for x in vars(self.work).values() if not isinstance(x, _OF_THIS_PROCESS)]
        return f"choice {hashlib.sha256(repr((facts, self.path)).encode()).hexdigest()[:12]}"


@dataclass
class _Compilation:
    choices: set[Choice] = field(default_factory=set)  # of the selector, in this attempt
    with_epilogue: set[Choice] = field(default_factory=set)
    unfused: dict[Choice, str] = field(default_factory=dict)  # each with its cause
    refused: Choice | None = None


_compilation: contextvars.ContextVar[_Compilation] = contextvars.ContextVar("compilation")


def _current() -> _Compilation:
    return _compilation.get(_Compilation())


def choose(work: selector.Work) -> Choice:
    _current().choices.add(choice := Choice(work, selector.select(work)))
    return choice


def claim_epilogue(choice: Choice) -> bool:
    """Whether this choice may take an epilogue. If so, it is taken to have one."""
    if choice in _current().unfused:
        return False
    _current().with_epilogue.add(choice)
    return True


def compile_graph(
    stock: Callable[..., Any], gm: torch.fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    modules = [x for x in gm.modules() if isinstance(x, torch.fx.GraphModule)]
    if not (
        overrides.installed() and any(x.target in BINDERS for m in modules for x in m.graph.nodes)
    ):
        return stock(gm, *args, **kwargs)
    undo = _compilation.set(state := _Compilation())
    try:
        while True:
            # Inductor's passes edit a graph in place.
            originals = [copy.deepcopy(x.graph) for x in modules]
            state.choices, state.refused = set(), None
            try:
                compiled = stock(gm, *args, **kwargs)
                break
            except Exception as error:
                if state.refused is None or not is_refusal(error):
                    raise
                _give_way(state, state.refused, error)
            for module, graph in zip(modules, originals, strict=True):
                module.graph = graph
    finally:
        _compilation.reset(undo)
    for choice in state.choices:
        selector.report_fallback(choice.work, choice.path.name, choice.path.cause)
        selector.report_fallback(choice.work, "no epilogue", state.unfused.get(choice, ""))
    return compiled


def _give_way(state: _Compilation, choice: Choice, error: Exception) -> None:
    if choice in state.with_epilogue and choice not in state.unfused:
        cause = f"{choice.path.name} did not compile with its epilogue: {summarise(error)}"
        state.unfused[choice] = cause
    else:
        selector.refuse(choice.work, choice.path, error)


def compile_kernel(
    stock: Callable[..., Any],
    pool: Any,
    kernel_name: str,
    source_code: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Notes whose kernel it is that fails, now or in a worker."""
    state = _current()
    choice = next((x for x in state.choices if x.token in source_code), None)

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        try:
            yield
        except Exception:
            state.refused = choice
            raise

    with watched():
        kernel = stock(pool, kernel_name, source_code, *args, **kwargs)
    if choice and isinstance(kernel, CodeCacheFuture):
        kernel.result = watched()(kernel.result)  # type: ignore[method-assign]
    return kernel
