"""What every check of `stress` is given."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from torch_fp8_ascend.runtime.record import record
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.conversions import Conversions
from torch_fp8_ascend.testing.formats import WrongResult
from torch_fp8_ascend.testing.gemms import Gemms

Variant = Gemms | Conversions  # calls that share a few compiled kernels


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


def draw(variant: Variant, run: Run, coarse: bool = False) -> Case:
    """On the host. `coarse` asks for values whose sums are exact, and so for a tight bound."""
    run.doing = str(variant)
    case = variant.draw(run.rng, "coarse" if coarse else "codes")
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
