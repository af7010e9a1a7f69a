"""Takes idle work out of Triton's interpreter, where the suite spends half its time.

No result changes. This file imports nothing of ours, so that the NPU double can run it on its own.
"""

import ctypes

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

stock_load = InterpreterBuilder.create_masked_load


def masked_load(builder, pointers, mask, other, *options, **named):
    """Reads the same addresses as stock, which visits every lane in turn, masked or not."""
    addresses, dtype = pointers.data, pointers.get_element_ty()
    if addresses.size < 512:
        return stock_load(builder, pointers, mask, other, *options, **named)
    values = np.zeros(addresses.shape, interpreter._get_np_dtype(dtype))
    if other is not None:
        values[...] = other.data.view(values.dtype)
    lanes = np.asarray(mask.data, bool)  # a descriptor passes a bare array
    lanes = ... if lanes.all() else lanes
    wanted = addresses[lanes].view(np.int64)
    if wanted.size:
        first, last = int(wanted.min()), int(wanted.max())
        memory = (ctypes.c_char * (last - first + values.itemsize)).from_address(first)
        at_each_byte = np.ndarray(last - first + 1, values.dtype, memory, strides=1)
        values[lanes] = at_each_byte[wanted - first]
    return TensorHandle(values, dtype)


def _share_types():
    """Each operation builds its result's type and shape anew, and formats a name for both."""
    stock_block, stock_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks, tensors = {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape]
        if not all(type(size) is int for size in key[2:]):
            return stock_block(self, element_ty, shape)
        if key not in blocks:
            stock_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            stock_tensor(self, handle, type)
            tensors[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def make_quick():
    InterpreterBuilder.create_masked_load = masked_load
    _share_types()
