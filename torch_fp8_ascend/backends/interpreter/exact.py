"""Corrects the arithmetic of Triton's interpreter on FP8 and bf16.

The interpreter stores these as raw bits. As shipped, its casts to FP8 lose carries, its casts to
bf16 truncate, it adds and multiplies the bits of bf16, and it reads e4m3's NaN as 480.
It also lacks `dot_scaled`, and the libdevice functions that Inductor's kernels call.
This file imports nothing from the package, so that the NPU double can run it on its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._utils import type_canonicalisation_dict
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW = {
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
}

_LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "atan", "atan2")},
    **{
        name: getattr(np, name)
        for group in (
            ("ceil", "copysign", "floor", "fmod", "isinf", "isnan", "signbit", "sqrt", "trunc"),
            ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2"),
            ("cos", "cosh", "sin", "sinh", "tan", "tanh"),
        )
        for name in group
    },
}


def _is_narrow(dtype: tl.dtype) -> bool:
    return dtype.scalar.name in _NARROW


def _widened(handle: TensorHandle) -> TensorHandle:
    if not _is_narrow(handle.dtype):
        return handle
    values = np.asarray(handle.data).view(_NARROW[handle.dtype.scalar.name])
    return TensorHandle(values.astype(np.float32), tl.float32)


def _rounded(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Round to nearest even. FP8 overflow does not saturate, so a missing clamp shows."""
    storage = interpreter._get_np_dtype(dtype.scalar)
    number = _NARROW.get(dtype.scalar.name, storage)
    return TensorHandle(np.asarray(values).astype(number).view(storage), dtype.scalar)


def _cast(builder: Any, source: TensorHandle, dtype: tl.dtype, rounding: Any = None) -> Any:
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        raise NotImplementedError("the exact interpreter rounds only to nearest")
    return _rounded(_widened(source).data, dtype)


def _elementwise(op: Callable[..., np.ndarray], *operands: TensorHandle) -> TensorHandle:
    values = op(*(_widened(operand).data for operand in operands))
    return _rounded(values, tl.int1 if values.dtype == np.bool_ else operands[0].dtype)


def _dot(builder: Any, x: TensorHandle, w: TensorHandle, acc: TensorHandle, *_: Any) -> Any:
    """In fp32, BLAS would round a sum differently for each CPU and each width of tile."""
    product = np.matmul(_widened(x).data, _widened(w).data, dtype=np.float64)
    return _rounded(product + acc.data, acc.dtype)


def _dot_scaled(
    builder: Any, x: Any, x_scale: Any, _: Any, w: Any, w_scale: Any, *rest: Any
) -> Any:
    """x is (M, K) and w is (K, N). Their e8m0 codes are (M, K / 32) and (N, K / 32)."""

    def spread(codes: TensorHandle) -> np.ndarray:
        return codes.data.view(ml_dtypes.float8_e8m0fnu).astype(np.float64).repeat(32, 1)

    product = (_widened(x).data * spread(x_scale)) @ (_widened(w).data * spread(w_scale).T)
    return _rounded(product + rest[-1].data, tl.float32)


def _fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) * y + z  # stock rounds the product


def _clamp(builder: Any, x: TensorHandle, low: TensorHandle, high: TensorHandle, nan: Any) -> Any:
    if nan == interpreter._ir.PROPAGATE_NAN.ALL:
        return _elementwise(np.clip, x, low, high)
    return _elementwise(np.fmin, _elementwise(np.fmax, x, low), high)


def _libdevice_call(op: Callable[..., np.ndarray], *operands: tl.tensor) -> tl.tensor:
    result = _elementwise(op, *(operand.handle for operand in operands))
    if any(operand.type.is_block() for operand in operands):
        return tl.tensor(result, tl.block_type(result.dtype, list(result.data.shape)))
    return tl.tensor(result, result.dtype)


def _reduce(stock: Callable[..., Any], reducer: Any, inputs: Any) -> Any:
    """Inductor's maximum and minimum, which the interpreter would call once for each element."""
    function = reducer.combine_fn.fn
    op = {"maximum": np.max, "minimum": np.min}.get(function.__name__)
    if op is not None and function.__module__ == "torch._inductor.runtime.triton_helpers":
        return reducer.min_max(inputs[0], val_reduce_op=op)
    return stock(reducer, inputs)


class _Format(str):
    """A format of `dot_scaled`. Triton 3.8 wants a string, and earlier versions a constexpr."""

    value = property(str)


def _with_constant_formats(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: stock(*(_Format(x) if isinstance(x, str) else x for x in args))


def _wrap_launches() -> None:
    stock_run, stock_patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[str] = set()

    def patch_once(function: Callable[..., Any]) -> Any:
        # Stock patches the language anew at every helper call, which is most of its running time.
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return stock_patch(function)

    def run(executor: Any, *args: Any, **kwargs: Any) -> None:
        patched.clear()
        # Masked-off lanes may divide by zero or overflow, as they do silently on a chip.
        with np.errstate(all="ignore"):
            stock_run(executor, *args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = run


def _skip_idle_work() -> None:
    """Stock rebuilds a table for each operation, and works out overflow checks that it ignores."""
    stock = functools.cache(interpreter._get_np_dtype)
    pointer = np.dtype(np.uint64)
    interpreter._get_np_dtype = lambda x: pointer if x.scalar.is_ptr() else stock(x.scalar)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def make_exact() -> None:
    builder = InterpreterBuilder
    if hasattr(builder, "is_exact"):
        return
    builder.is_exact = True
    stock_patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, *scope: Any) -> None:
        # A loop bound is an array of one element, which numpy 2.4 no longer takes as an int.
        stock_patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.binary_op = lambda _, x, y, op: _elementwise(op, x, y)
    builder.create_fneg = lambda _, x: _elementwise(np.negative, x)
    builder.create_fma = lambda _, *operands: _elementwise(_fma, *operands)
    builder.create_dot, builder.create_dot_scaled = _dot, _dot_scaled
    semantic = tl.semantic.TritonSemantic
    semantic.dot_scaled = _with_constant_formats(semantic.dot_scaled)
    builder.get_bf16 = lambda _, value: _rounded(np.array([value], np.float32), tl.bfloat16)
    # Chips drop a NaN in a plain maximum, minimum or clamp; a kernel must ask to keep it.
    builder.create_maxnumf = lambda _, x, y: _elementwise(np.fmax, x, y)
    builder.create_minnumf = lambda _, x, y: _elementwise(np.fmin, x, y)
    builder.create_clampf = _clamp
    interpreter._patch_lang_tensor = patch_tensor
    stock_reduce = interpreter.ReduceOps.apply_impl
    interpreter.ReduceOps.apply_impl = lambda self, inputs: _reduce(stock_reduce, self, inputs)
    for name, op in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_libdevice_call, op))
    type_canonicalisation_dict["float8_e8m0fnu"] = "u8"  # as Inductor's signatures have it
    _wrap_launches()
    _skip_idle_work()
