"""What ran on the double. A script may import this, and clear the lists."""

import ctypes
from typing import NamedTuple


class Launch(NamedTuple):
    kernel: object  # the Python function
    arguments: dict  # by name; a tensor is given as its dtype
    grid: tuple
    device: int
    stream: int


launches: list[Launch] = []  # Triton kernels
vendor_ops: list[str] = []  # aten ops that CANN would have run
generators: list[str] = []  # "main" or "no-linear", for each kernel that torch_npu generated


def cann_variable(name):
    """An int that cann.c exports."""
    return ctypes.c_int.in_dll(ctypes.CDLL("libascendcl.so"), name).value
