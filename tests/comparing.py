"""Comparisons that the oracle's own does not cover."""

from unittest import mock

import numpy as np
import torch

from torch_fp8_ascend.testing.formats import values


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(values(actual), values(expected))


def opcheck(op, *args, **kwargs):
    """Every check of torch.library.opcheck. It compares with allclose, which lacks FP8."""
    stock = torch.allclose

    def allclose(*pair, **options):
        return stock(*(x.view(torch.uint8) if x.itemsize == 1 else x for x in pair), **options)

    with mock.patch("torch.allclose", allclose):
        torch.library.opcheck(op, args, kwargs)
