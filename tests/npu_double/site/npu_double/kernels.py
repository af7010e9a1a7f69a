"""Runs Triton kernels on `npu` tensors in the exact interpreter, with the 950's known faults."""

import errno
import functools
import inspect
import math
import os
import runpy
import time
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from sitecustomize import ROOT
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

import npu_double
from npu_double import graphs

MAX_PROGRAMS = 65535

# By path: importing the package would take over the ops behind the script's back.
exact = runpy.run_path(str(ROOT / "torch_fp8_ascend" / "backends/interpreter/exact.py"))
exact["make_exact"]()
runpy.run_path(str(ROOT / "tests" / "quick_interpreter.py"))["make_quick"]()


def compile_hint(block, name):
    """Only a compiler reads it."""


# torch_npu's generated code imports this part of Triton-Ascend.
if npu_double.TRITON_ASCEND == "3.2.0":
    tl.extra.ascend = types.SimpleNamespace(libdevice=tl.extra.libdevice)
    tl.compile_hint = compile_hint
else:
    tl.extra.cann = types.SimpleNamespace(
        extension=types.SimpleNamespace(compile_hint=compile_hint), libdevice=tl.extra.libdevice
    )
tl.math.tanh = tl.extra.libdevice.tanh

# Nothing can be timed here, so under `triton.autotune` every config ties and the first one wins.
Autotuner._bench = lambda *_, **__: [1.0] * 3


def arange_of_any_length(semantic, start, end, *, ret_ty=None):
    handle = semantic.builder.create_make_range(None, start, end)
    return semantic.tensor(handle, ret_ty or tl.block_type(tl.int32, [end - start]))


# Triton-Ascend takes blocks of any size, and torch_npu's main generator relies on that.
tl.semantic.TritonSemantic.arange = arange_of_any_length
tl.core.validate_block_shape = math.prod


def with_propagate_nan(stock):
    """Triton-Ascend's tl.max and tl.min can keep a NaN."""

    def reduce(values, axis=None, *args, propagate_nan=False, **kwargs):
        result = stock(values, axis, *args, **kwargs)
        if propagate_nan and values.dtype.is_floating():
            nans = tl.sum((values != values).to(tl.int32), axis, kwargs.get("keep_dims", False))
            result = tl.where(nans > 0, float("nan"), result)
        return result

    return reduce


tl.max, tl.min = with_propagate_nan(tl.max), with_propagate_nan(tl.min)

exact_run = GridExecutor.__call__
exact_ops = dict(vars(InterpreterBuilder))
faults = npu_double.faults


def dot_as_on_chip(builder, a, b, *rest):
    if a.dtype.is_fp8() and b.dtype.is_fp8():
        read_as = tl.float8e5 if a.dtype.is_fp8e4nv() else tl.float8e4nv
        # The cube routine is chosen from A's type alone.
        b = TensorHandle(b.data, read_as if "fp8-dot" in faults else a.dtype)
    product = exact_ops["create_dot"](builder, a, b, *rest)
    if "large-tile" in faults and product.data.size > 64 * 64:
        product.data[-1, 0] += 1
    return product


def dot_scaled_as_on_chip(builder, a, scale_a, format_a, b, scale_b, *rest):
    if a.data.shape[1] % 64 or "dot-scaled" in faults:  # the scales are loaded in pairs, or lost
        scale_a = TensorHandle(np.zeros_like(scale_a.data), scale_a.dtype)
    b = TensorHandle(b.data, a.dtype)
    return exact_ops["create_dot_scaled"](builder, a, scale_a, format_a, b, scale_b, *rest)


def cast_as_on_chip(builder, source, dtype, *rest):
    if "cast" in faults and dtype.scalar.is_fp8() and source.data.dtype == np.float32:
        source = TensorHandle(source.data * np.float32(1 + 2**-20), source.dtype)  # ties go up
    return exact_ops["create_fp_to_fp"](builder, source, dtype, *rest)


def divide_as_on_chip(builder, x, y):
    if "division" in faults:
        return TensorHandle(x.data * (1 / y.data) * np.float32(1 + 2**-23), x.dtype)
    return exact_ops["create_precise_divf"](builder, x, y)


on_chip = {
    "create_dot": dot_as_on_chip,
    "create_dot_scaled": dot_scaled_as_on_chip,
    "create_fp_to_fp": cast_as_on_chip,
    "create_precise_divf": divide_as_on_chip,
}


def run(executor, *args, **kwargs):
    arguments = dict(zip(inspect.signature(executor.fn).parameters, args, strict=False)) | kwargs
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    devices = {tensor.device for tensor in tensors.values()}
    if not any(device.type == "npu" for device in devices):
        return exact_run(executor, *args, **kwargs)

    from npu_double.aten import on_host

    current = torch.npu.current_device()
    if devices != {torch.device("npu", current)}:
        raise RuntimeError(f"a kernel launched on npu:{current} got tensors on {devices}")
    if refused := [name for name, value in arguments.items() if callable(value)]:
        raise TypeError(f"Callable constexpr at index {refused[0]} is not supported")
    if "full-disk" in faults:
        raise OSError(errno.ENOSPC, "No space left on device")
    if "no-pybind11" in faults:  # Triton-Ascend builds each kernel's launcher with it
        raise ModuleNotFoundError("No module named 'pybind11'")
    if not executor.fn.__name__.startswith("triton_"):  # Inductor's were compiled beforehand
        npu_double.compile_kernel(arguments.get("K"), arguments.get("BLOCK_M", 0), 0)
    if "no-kernels" in faults:
        raise RuntimeError("0 active drivers ([]). There should only be one.")
    if any("float8" in str(x.dtype) for x in tensors.values()):
        if "no-fp8-kernels" in faults:
            raise CompilationError(None, None, "[double] this compiler does not support FP8 types")
        if "crash" in faults:
            os.abort()
        if "hang" in faults:
            time.sleep(3600)
    grid = executor.grid(arguments) if callable(executor.grid) else executor.grid
    if torch.Size(grid).numel() > MAX_PROGRAMS:
        raise RuntimeError(f"a grid may not exceed {MAX_PROGRAMS} programs, but got {grid}")
    described = arguments | {name: tensor.dtype for name, tensor in tensors.items()}
    stream = torch.npu.current_stream().stream_id
    npu_double.launches.append(npu_double.Launch(executor.fn, described, grid, current, stream))
    on_hosts = {name: on_host(x) for name, x in tensors.items()}
    return graphs.issue(functools.partial(interpret, executor, arguments | on_hosts))


def interpret(executor, arguments):
    with mock.patch.multiple(InterpreterBuilder, **on_chip):
        result = exact_run(executor, **arguments)
    if "template" in faults and executor.fn.__name__.startswith("triton_tem"):
        out = next(x for name, x in arguments.items() if name.startswith("out_ptr"))
        out.view(torch.uint8).view(-1)[1::97] ^= 0x10
    return result


GridExecutor.__call__ = run
