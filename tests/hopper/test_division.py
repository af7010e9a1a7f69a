"""Division by FMA."""

import pytest
import torch
import triton
import triton.language as tl

from tests.comparing import assert_same_bits
from tests.devices import DEVICE
from torch_fp8_ascend.backends.hopper.division import (
    divide_by_amax_scale,
    divide_by_block,
    divide_by_large,
    divide_by_scale,
)


@triton.jit
def division_table_kernel(x, y, by_scale, by_block):
    i = tl.arange(0, 256)
    top, bottom = tl.load(x + i)[None, :], tl.load(y + tl.program_id(0) + tl.arange(0, 1))[:, None]
    offsets = tl.program_id(0) * 256 + i[None, :]
    tl.store(by_scale + offsets, divide_by_scale(top, bottom))
    tl.store(by_block + offsets, divide_by_block(top, bottom))


@pytest.mark.parametrize("size", [1e-44, 1e-36, 1e-15, 1.0, 1e20, 1e36])
def test_the_division_is_ieees(size):
    special = torch.tensor([0.0, -0.0, float("inf"), float("nan")])
    x = torch.cat([special, torch.randn(252) * 30 * size])
    y = torch.cat([special[[0, 2, 3]], (torch.rand(125) + 1) * size])
    by_scale, by_block = (torch.empty(128, 256, device=DEVICE) for _ in range(2))
    division_table_kernel[(128,)](x.to(DEVICE), y.to(DEVICE), by_scale, by_block)
    right = x / y[:, None]
    assert_same_bits(by_scale, right)
    assert torch.equal(by_scale.cpu()[3:, :2].signbit(), right[3:, :2].signbit())
    torch.testing.assert_close(
        by_block.cpu(), right, rtol=2**-21 if size > 1e-38 else 0.1, atol=0, equal_nan=True
    )


@triton.jit
def special_divisions_kernel(x, y, from_amax, by_large):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)[None, :]
    top, bottom = tl.load(x + i), tl.load(y + tl.program_id(0) + tl.arange(0, 1))[:, None]
    tl.store(from_amax + i, divide_by_amax_scale(top, bottom))
    tl.store(by_large + i, divide_by_large(top, bottom))


def test_the_shorter_divisions():
    """One is for quotients within FP8's range, and the other for divisors of 1 or more."""
    y = torch.cat([torch.logspace(-126, 119, 126, base=2), torch.tensor([torch.inf, torch.nan])])
    x = (torch.rand(128, 256) * 2 - 1) * 448 * y.nan_to_num(1.0, 1.0)[:, None]
    x[:, :2], x[-2, 2] = torch.tensor([0.0, -0.0]), torch.inf
    from_amax, by_large = (torch.empty(128, 256, device=DEVICE) for _ in range(2))
    special_divisions_kernel[(128,)](x.to(DEVICE), y.to(DEVICE), from_amax, by_large)
    right, large = x / y[:, None], ~(y < 1)
    assert_same_bits(from_amax, right)
    assert torch.equal(from_amax.cpu()[:-1, :2].signbit(), right[:-1, :2].signbit())
    torch.testing.assert_close(
        by_large.cpu()[large], right[large], rtol=2**-23, atol=0, equal_nan=True
    )
