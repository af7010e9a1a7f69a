"""Runs Triton kernels on `npu` tensors in the exact interpreter, with the 950's known faults."""

import inspect
import math
import runpy
import types

import torch
import triton.language as tl
from sitecustomize import ROOT
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

import npu_double

MAX_PROGRAMS = 65535

# By path: importing the package would take over the ops behind the script's back.
exact = runpy.run_path(str(ROOT / "torch_fp8_ascend" / "targets" / "exact_interpreter.py"))
exact["make_exact"]()

# torch_npu's generated code imports this part of Triton-Ascend.
tl.extra.cann = types.SimpleNamespace(
    extension=types.SimpleNamespace(), libdevice=tl.extra.libdevice
)
tl.math.tanh = tl.extra.libdevice.tanh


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

exact_run, exact_dot = GridExecutor.__call__, InterpreterBuilder.create_dot


def dot_as_on_chip(builder, a, b, *rest):
    if a.dtype.is_fp8() and b.dtype.is_fp8():
        b = TensorHandle(b.data, a.dtype)  # the cube routine is chosen from A's type alone
    return exact_dot(builder, a, b, *rest)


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
    grid = executor.grid(arguments) if callable(executor.grid) else executor.grid
    if torch.Size(grid).numel() > MAX_PROGRAMS:
        raise RuntimeError(f"a grid may not exceed {MAX_PROGRAMS} programs, but got {grid}")
    described = arguments | {name: tensor.dtype for name, tensor in tensors.items()}
    stream = torch.npu.current_stream().stream_id
    npu_double.launches.append(npu_double.Launch(executor.fn, described, grid, current, stream))
    InterpreterBuilder.create_dot = dot_as_on_chip
    try:
        return exact_run(executor, **arguments | {name: on_host(x) for name, x in tensors.items()})
    finally:
        InterpreterBuilder.create_dot = exact_dot


GridExecutor.__call__ = run
