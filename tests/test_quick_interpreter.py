"""The suite's shortcuts through Triton's interpreter change nothing."""

import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tests.quick_interpreter import masked_load, stock_load

pytestmark = pytest.mark.host
CACHE_OPTIONS = [None] * (stock_load.__code__.co_argcount - 4)  # unused, and fewer in Triton 3.9


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize(("dtype", "size"), [(tl.float8e5, 1), (tl.bfloat16, 2), (tl.int64, 8)])
def test_a_load_reads_what_stock_reads(dtype, size, share):
    random = np.random.default_rng(0)
    memory, mask = random.integers(256, size=4096, dtype=np.uint8), random.random((32, 48)) < share
    # Unaligned where the mask is set, and unreadable elsewhere.
    addresses = mask * (memory.ctypes.data + random.integers(4096 - size + 1, size=mask.shape))
    pointers = TensorHandle(addresses.astype(np.uint64), tl.pointer_type(dtype))
    for other in (None, TensorHandle(np.full(mask.shape, 7, f"u{size}"), dtype)):
        arguments = None, pointers, TensorHandle(mask, tl.int1), other, *CACHE_OPTIONS
        ours, stock = masked_load(*arguments), stock_load(*arguments)
        np.testing.assert_array_equal(ours.data, stock.data, strict=True)
        assert ours.dtype == stock.dtype
