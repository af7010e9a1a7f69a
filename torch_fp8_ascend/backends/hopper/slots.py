"""Hopper's own slots, beside those of kernels/slots.py."""

from typing import Any

# ptx.py: a kernel calls it before it touches what an earlier kernel may write.
ENTRY: Any = None
# What a part that wraps a main loop, or a rescaling, calls in turn.
INNER_LOOP: Any = None
INNER_RESCALE: Any = None
# mx.py: the MX scales of 128 elements of each row.
FOUR_CODES_A: Any = None
FOUR_CODES_B: Any = None
