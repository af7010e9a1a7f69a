"""Turns our kernels and lowerings on and off for a device type."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import warnings

import torch

from _torch_fp8_ascend_startup import after_import
from torch_fp8_ascend.backends import interpreter
from torch_fp8_ascend.ops import opaque, overrides, views  # noqa: F401  (a saved graph calls these)

_COMPILER = "torch._inductor.compile_fx"


def enable(device: str | torch.device) -> contextlib.AbstractContextManager[object]:
    """Serve the scaled GEMM ops on "npu", "cuda" or "cpu" with our kernels, eager and compiled.

    It takes effect at once, for every thread. Used in a `with`, it puts back what it found.
    "cpu" runs Triton's interpreter, and needs TRITON_INTERPRET=1.
    """
    device_type = _device_type(device)
    undo = contextlib.ExitStack()
    if not overrides.is_installed(device_type):
        _check_requirements(device_type)
        _hook_into_inductor_on_import()
        overrides.install(device_type)
        _forget_compiled_code()
        undo.callback(disable, device_type)
    return undo


def disable(device: str | torch.device) -> None:
    """Give the ops and lowerings of a device type back to PyTorch or torch_npu."""
    device_type = _device_type(device)
    if overrides.is_installed(device_type):
        overrides.uninstall(device_type)
        _forget_compiled_code()


def enable_npu_if_present() -> None:
    """What importing the package does."""
    if importlib.util.find_spec("torch_npu") is not None:
        try:
            enable("npu")
        except RuntimeError as error:
            warnings.warn(f"torch_fp8_ascend is off: {error}", stacklevel=2)


def _device_type(device: str | torch.device) -> str:
    # torch.device("npu") cannot be parsed until torch_npu is imported.
    device_type = str(device).partition(":")[0]
    if device_type not in overrides.DISPATCH_KEYS:
        raise ValueError(f"device must be 'npu', 'cuda' or 'cpu', but got {device!r}")
    return device_type


def _check_requirements(device_type: str) -> None:
    if device_type == "npu":
        try:
            # It must register its kernels first, or they would replace ours.
            importlib.import_module("torch_npu")
        except (ImportError, OSError) as error:
            raise RuntimeError(f"'npu' needs torch_npu and CANN: {error}") from error
    if importlib.util.find_spec("triton") is None:
        package = "triton-ascend" if device_type == "npu" else "triton"
        raise RuntimeError(f"{device_type!r} needs Triton: install {package}")
    if device_type == "cpu":
        if importlib.util.find_spec("ml_dtypes") is None:
            raise RuntimeError("'cpu' needs ml_dtypes for Triton's interpreter: install ml_dtypes")
        interpreter.prepare()


def _forget_compiled_code() -> None:
    """Dynamo has no guard on who serves an op, so it would keep running the other side's code."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


@functools.cache
def _hook_into_inductor_on_import() -> None:
    """Importing Inductor takes seconds, which a program that never compiles should not pay."""
    after_import("torch._inductor", _watch_for_compiler)


def _watch_for_compiler() -> None:
    """If that module is gone, the attempt is made now, and fails."""
    awaited = _COMPILER if importlib.util.find_spec(_COMPILER) else "torch._inductor"
    after_import(awaited, _hook_into_inductor)


def _hook_into_inductor() -> None:
    try:
        importlib.import_module(_COMPILER)
        from torch_fp8_ascend.lowerings import hooks

        hooks.install()
    except Exception as error:  # Inductor's API is private, and may have changed in any way
        opaque.hide_from_inductor()
        warnings.warn(
            "torch_fp8_ascend: fusion is off, and compiled code calls the eager ops, because the "
            f"lowerings do not fit Inductor in torch {torch.__version__}: {error!r}",
            stacklevel=2,
        )
