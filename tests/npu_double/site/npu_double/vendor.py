"""The 950's scaled GEMMs, dense and grouped: the refusals in CANN's manual, and the product."""

import ctypes
import functools
import itertools
import math

import ml_dtypes
import numpy as np

import npu_double
from npu_double import graphs

TYPES = {
    0: np.float32,
    1: np.float16,
    2: np.int8,
    9: np.int64,
    27: ml_dtypes.bfloat16,
    35: ml_dtypes.float8_e5m2,
    36: ml_dtypes.float8_e4m3fn,
    37: ml_dtypes.float8_e8m0fnu,
    40: ml_dtypes.float4_e2m1fn,
}
E5M2, E4M3, E8M0, FP4 = (TYPES[code] for code in (35, 36, 37, 40))
FP8, NZ = (E4M3, E5M2), 29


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
        if self.format == NZ:
            return self.from_strips(shape, transposed=strides[-1] != 1).view(dtype)
        if dtype == FP4:  # sizes, strides and the offset count halves of a byte
            packed = self.bytes(self.offset // 2, (length + 1) // 2)
            memory = np.stack([packed & 15, packed >> 4], -1)
        else:
            memory = self.bytes(self.offset * dtype.itemsize, length * dtype.itemsize)
        return np.ndarray(shape, dtype, memory, strides=[x * dtype.itemsize for x in strides])

    def copy(self):
        """torch_npu frees its own before a graph is replayed."""
        return Tensor.from_buffer_copy(self)

    def bytes(self, start, length):
        return np.ctypeslib.as_array((ctypes.c_uint8 * length).from_address(self.data + start))

    def from_strips(self, shape, transposed):
        """The view is taken for the whole storage, so a slice is misread."""
        *stack, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        padded = *stack, math.ceil(columns / 32), math.ceil(rows / 16) * 16, 32
        strips = self.bytes(0, math.prod(padded)).reshape(padded)
        plain = strips.swapaxes(-3, -2).reshape(*stack, padded[-2], -1)[..., :rows, :columns]
        return plain.swapaxes(-2, -1) if transposed else plain


def require(condition, refusal):
    if not condition:
        raise ValueError(refusal)


def spread_blocks(a, b, scale_a, scale_b, bias, group_size):
    """Each scale, repeated over its operand. A block size of 0 is inferred, if it divides."""
    (m, k), n, mx = a.shape, b.shape[1], scale_a.ndim == 3
    if mx:
        require(scale_a.dtype == scale_b.dtype == E8M0, "3-D scales must be e8m0")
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


def is_transposed(tensor, dim=-2):
    """Whether `dim` runs faster than the next dimension. None where a size of 1 leaves it open."""
    return None if 1 in tensor.shape[dim:][:2] else tensor.strides[dim] < tensor.strides[dim + 1]


def check_types(a, b, scale_a, nz):
    require((a.dtype in FP8 and b.dtype in FP8) or a.dtype == b.dtype == FP4, "bad operand types")
    require(a.dtype != FP4 or scale_a.dtype == E8M0, "FP4 needs MX scales")
    if nz:
        require(a.dtype == b.dtype == E4M3 and scale_a.dtype == E8M0, "NZ takes only e4m3 in MX")
        require(1 not in b.shape[-2:], "an NZ weight may have no dimension of 1")


def dense(a, b, scale_a, scale_b, bias, group_size, out, nz):
    check_types(a, b, scale_a, nz)
    if a.dtype == FP4:
        require(not is_transposed(a) and is_transposed(b) is not False, "FP4 must lie along K")
        require(math.ceil(len(b) / 32) % 2 == 0, "FP4 needs an even number of blocks")
    multiply(a, b, scale_a, scale_b, bias, group_size, out)


def grouped(a, b, scale_a, scale_b, bias, groups, split_item, group_type, list_type, out, nz):
    check_types(a, b, scale_a, nz)
    require((a.ndim, b.ndim, group_type) == (2, 3, 0), "the double divides only M")
    require(split_item in (2, 3) and list_type in (0, 1), "bad splitItem or groupListType")
    require(not is_transposed(a), "x may not be transposed")
    require(bias is None or a.dtype == FP4, "FP8 groups take no bias")
    require((groups.dtype, groups.shape) == (np.int64, b.shape[:1]), "groupList must be (g,) int64")
    require(len(b) <= 1024, "there may be at most 1024 groups")
    require(len(scale_b) == len(b) and len(scale_a) == len(a), "bad scale shapes")
    require(out.shape == (len(a), b.shape[2]), "bad out shape")
    if scale_b.ndim > 2:
        orders = {is_transposed(b), is_transposed(scale_b, 1)}
        require(orders != {True, False}, "weight and scale must be transposed alike")
    # The chip cannot refuse these, since it reads them only as it runs.
    ends = [0, *(groups.cumsum() if list_type else groups)]
    require(ends == sorted(ends) and ends[-1] <= len(a), "groupList is out of order or of range")
    out[:] = np.nan  # rows in no group keep what the memory held
    size = {1: 0, 2: 1 << 32 | 128 << 16 | 128, 3: 1 << 32 | 1 << 16 | 32}[scale_a.ndim]
    for group, (start, stop) in enumerate(itertools.pairwise(ends)):
        if stop > start:
            rows, own = slice(start, stop), None if bias is None else bias[group]
            multiply(a[rows], b[group], scale_a[rows], scale_b[group], own, size, out[rows])


refusal = ctypes.create_string_buffer(200)


def serve(slot, name, kernel, parameters):
    """Gives the callback that C now holds, which must be kept alive."""
    nz = name.endswith("Nz")

    def run(given):
        kernel(*(x.array() if isinstance(x, Tensor) else x for x in given), nz)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, *parameters)
    def entry(*arguments):
        npu_double.vendor_ops.append(name)
        try:
            given = [x if isinstance(x, int) else x[0].copy() if x else None for x in arguments]
            formats = [isinstance(x, Tensor) and x.format == NZ for x in given]
            require(formats.pop(1) == nz and not any(formats), "a tensor is in the wrong format")
            if slot == "vendor_gemm":  # which cann.c captures
                run(given)
            else:
                graphs.issue(functools.partial(run, given))
        except Exception as error:  # ctypes would print it, and report success
            refusal.value = repr(error).encode()[:199]
            return ctypes.addressof(refusal)
        return None

    pointer = ctypes.c_void_p.in_dll(ctypes.CDLL("libascendcl.so"), slot)
    pointer.value = ctypes.cast(entry, ctypes.c_void_p).value
    return entry


TENSOR, INT = ctypes.POINTER(Tensor), ctypes.c_int64
DENSE, GROUPED = (*[TENSOR] * 5, INT, TENSOR), (*[TENSOR] * 6, INT, INT, INT, TENSOR)
entries = (
    serve("vendor_gemm", "aclnnQuantMatmulV5", dense, DENSE),
    serve("vendor_gemm_nz", "aclnnQuantMatmulWeightNz", dense, DENSE),
    serve("vendor_grouped", "aclnnGroupedMatmulV4", grouped, GROUPED),
    serve("vendor_grouped_nz", "aclnnGroupedMatmulWeightNz", grouped, GROUPED),
)
