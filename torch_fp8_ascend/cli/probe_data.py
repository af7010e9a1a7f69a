"""The inputs of `doctor`'s probes. Every right answer is exact, so none needs a tolerance."""

import torch

from torch_fp8_ascend.ops.layouts import moved

SIDE = 16
MX_ONE = 127
_VALUES = (-3.0, -2.0, -1.5, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0)


class WrongResult(Exception):
    pass


def values(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.tensor(_VALUES)[torch.randint(len(_VALUES), shape)].to(dtype)


def vector(dtype: torch.dtype) -> torch.Tensor:
    """Ragged, and the same each time."""
    return torch.tensor(_VALUES).repeat(29)[:257].to(dtype)


def matrices(
    k: int, *dtypes: torch.dtype, m: int = SIDE, n: int = SIDE
) -> tuple[torch.Tensor, ...]:
    return values(dtypes[0], m, k), values(dtypes[1], n, k).t()


def expect(result: torch.Tensor, right: torch.Tensor) -> None:
    error = (moved(result, "cpu").double() - right.double()).abs().max().item()
    if error != 0:
        raise WrongResult(f"max error {error:.2g}")
