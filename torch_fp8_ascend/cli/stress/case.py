"""One call with its right answer, and what every check is given."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_fp8_ascend.cli.probe_data import WrongResult
from torch_fp8_ascend.cli.stress import buffers, reference
from torch_fp8_ascend.ops.record import record

Results = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Counts:
    calls: int = 10_000
    variants: int = 128
    leak_calls: int = 100_000
    rounds: int = 100
    elements: int = 2**31


@dataclass
class Run:
    device: torch.device
    rng: random.Random
    counts: Counts
    doing: str = ""  # printed beside a failure


# A part of a check, which can be repeated alone. It gives the number of calls that it checked.
Part = Callable[[Run], int]


@dataclass
class Case:
    op: Any
    args: tuple[Any, ...]
    right: Sequence[reference.Bounds]
    out: torch.Tensor | None = None

    def __call__(self) -> Results:
        if self.out is not None:
            self.op(*self.args, out=self.out)
            return (self.out,)
        found = self.op(*self.args)
        return (found,) if isinstance(found, torch.Tensor) else tuple(found)

    def __str__(self) -> str:
        return ", ".join(
            f"{tuple(x.shape)} by {x.stride()} at {x.storage_offset()}" for x in self.tensors
        )

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in tree_leaves((self.args, self.out)) if isinstance(x, torch.Tensor)]

    def on(self, device: torch.device, guards: bool = True) -> "Case":
        args, out = tree_map_only(
            torch.Tensor, lambda x: buffers.copied(x, device, guards), (self.args, self.out)
        )
        return replace(self, args=args, out=out)

    def check(self, results: Results) -> None:
        for result, bounds in zip(results, self.right, strict=True):
            reference.check(result, bounds)
        if self.out is not None:
            buffers.check_guards(results[0])


class Variant(Protocol):
    """Calls that share a few compiled kernels."""

    def draw(self, run: Run, coarse: bool = False) -> Case:
        """On the host. `coarse` asks for values whose sums are exact, and so for a tight bound."""


def only(size: int) -> range:
    return range(size, size + 1)


def draw(variant: Variant, run: Run, coarse: bool = False) -> Case:
    run.doing = str(variant)
    case = variant.draw(run, coarse)
    run.doing += f" on {case}"
    return case


@contextlib.contextmanager
def on_our_kernels(path: str = "triton") -> Iterator[None]:
    with record() as notes:
        yield
    others = [x for x in notes if x.path in ("torch", "vendor", "stock")]
    if others or path not in (x.path for x in notes):
        found = ", ".join(f"{x.path} ({x.reason})" for x in (others or notes)[:2])
        raise WrongResult(f"our {path} kernel did not run, but {found or 'nothing of ours'}")


def check_same_bits(results: Results, first: Results) -> None:
    for result, other in zip(results, first, strict=True):
        if not torch.equal(result.view(torch.uint8), other.view(torch.uint8)):
            raise WrongResult("a repeated call gave other bits than the first")
