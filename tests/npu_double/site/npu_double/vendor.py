"""aclnnQuantMatmulV5 for FP8 on the 950: the refusals in CANN's manual, and the product."""

import ctypes
import math

import ml_dtypes
import numpy as np

import npu_double

TYPES = {
    0: np.float32,
    1: np.float16,
    2: np.int8,
    27: ml_dtypes.bfloat16,
    35: ml_dtypes.float8_e5m2,
    36: ml_dtypes.float8_e4m3fn,
    37: ml_dtypes.float8_e8m0fnu,
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("rank", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 8),
        ("strides", ctypes.c_int64 * 8),
        ("offset", ctypes.c_int64),
        ("dtype", ctypes.c_int),
        ("format", ctypes.c_int),
        ("data", ctypes.c_void_p),
    )

    def array(self):
        dtype = np.dtype(TYPES[self.dtype])
        shape, strides = self.sizes[: self.rank], self.strides[: self.rank]
        if 0 in shape:
            return np.empty(shape, dtype)
        length = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        start = self.data + self.offset * dtype.itemsize
        memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(start)
        return np.ndarray(shape, dtype, memory, strides=[x * dtype.itemsize for x in strides])


def require(condition, refusal):
    if not condition:
        raise ValueError(refusal)


def spread_blocks(a, b, scale_a, scale_b, bias, group_size):
    """Each scale, repeated over its operand. A block size of 0 is inferred, if it divides."""
    (m, k), n, mx = a.shape, b.shape[1], scale_a.ndim == 3
    if mx:
        require(scale_a.dtype == scale_b.dtype == TYPES[37], "3-D scales must be e8m0")
        pairs = math.ceil(k / 64)
        require((scale_a.shape, scale_b.shape) == ((m, pairs, 2), (pairs, n, 2)), "bad MX shapes")
        scale_a, scale_b = scale_a.reshape(m, -1), scale_b.transpose(0, 2, 1).reshape(-1, n)
    else:
        require(scale_a.dtype == scale_b.dtype == np.float32, "2-D scales must be fp32")
        require(bias is None, "block scales take no bias")
    given = [group_size >> shift & 0xFFFF for shift in (32, 16, 0)]
    counts = len(scale_a), scale_b.shape[1], scale_a.shape[1]
    sizes = [x or size / count for x, size, count in zip(given, (m, n, k), counts, strict=True)]
    require(sizes in ([[1, 1, 32]] if mx else [[1, 128, 128], [128] * 3]), f"groupSize is {sizes}")
    rows, columns, span = map(int, sizes)
    if not mx:
        right = [
            math.ceil(x / size)
            for x, size in zip((m, k, k, n), (rows, span, span, columns), strict=True)
        ]
        require([*scale_a.shape, *scale_b.shape] == right, "the scales do not match groupSize")
    return (
        scale_a.repeat(rows, 0).repeat(span, 1)[:m, :k],
        scale_b.repeat(span, 0).repeat(columns, 1)[:k, :n],
    )


@np.errstate(all="ignore")
def multiply(a, b, scale_a, scale_b, bias, group_size, out):
    name = "DT_INT8" if out.dtype == np.int8 else "of a type"
    require(out.itemsize > 1, f"out is {name}, which FP8 inputs do not support")
    require(
        bias is None or (bias.dtype, bias.shape) == (np.float32, b.shape[1:]),
        "bias must be (n,) fp32",
    )
    require(scale_a.ndim == scale_b.ndim, "the scales must have the same rank")
    if scale_a.ndim > 1:
        scale_a, scale_b = spread_blocks(a, b, scale_a, scale_b, bias, group_size)
    else:
        require(scale_a.dtype == scale_b.dtype == np.float32, "1-D scales must be fp32")
        require(len(scale_a) in (1, len(a)) and len(scale_b) in (1, b.shape[1]), "bad scale shapes")
        one_by_many = len(scale_a) == 1 < len(a) and len(scale_b) > 1
        require(bias is None or not one_by_many, "one scale by many takes no bias")
        scale_a = scale_a[:, None]
    if "vendor" in npu_double.faults:
        scale_b = np.ones_like(scale_b)
    product = (a.astype(float) * scale_a.astype(float)) @ (b.astype(float) * scale_b.astype(float))
    out[:] = (product + (0 if bias is None else bias)).astype(np.float32)


refusal = ctypes.create_string_buffer(200)


@ctypes.CFUNCTYPE(
    ctypes.c_void_p, *[ctypes.POINTER(Tensor)] * 5, ctypes.c_int64, ctypes.POINTER(Tensor)
)
def entry(*arguments):
    npu_double.vendor_ops.append("aclnnQuantMatmulV5")
    try:
        multiply(
            *(x if isinstance(x, int) else x.contents.array() if x else None for x in arguments)
        )
    except Exception as error:  # ctypes would print it, and report success
        refusal.value = repr(error).encode()[:199]
        return ctypes.addressof(refusal)
    return None


slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libascendcl.so"), "vendor_gemm")
slot.value = ctypes.cast(entry, ctypes.c_void_p).value
