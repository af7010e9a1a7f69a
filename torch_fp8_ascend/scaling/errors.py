"""The error that bad input gets, and the words that its messages share."""

from collections.abc import Iterable, Sequence

import torch


class ScaledMMError(RuntimeError, ValueError):
    """Bad input. PyTorch's back ends raise either base class, so callers catch either."""


def one_of(choices: Iterable[object]) -> str:
    *rest, last = dict.fromkeys(map(str, choices))
    return f"{', '.join(rest)} or {last}" if rest else last


def check_dtype(name: str, dtype: torch.dtype, accepted: Iterable[object]) -> None:
    if dtype not in accepted:
        raise ScaledMMError(f"{name} must be {one_of(accepted)}, but got {dtype}")


def check_choice(name: str, value: str, accepted: Sequence[str]) -> None:
    if value not in accepted:
        raise ScaledMMError(f"{name} must be {one_of(map(repr, accepted))}, but got {value!r}")


def check_devices(first: tuple[str, torch.Tensor], *rest: tuple[str, torch.Tensor | None]) -> None:
    device = first[1].device
    for name, tensor in rest:
        if tensor is not None and tensor.device != device:
            raise ScaledMMError(
                f"{name} must be on {device}, as {first[0]} is, but is on {tensor.device}"
            )
