"""Start-up hooks. They sit outside the package because importing it takes over the NPU's ops."""

import functools
import importlib
import importlib.abc
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self.action()

        loader.exec_module = execute_then_act
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    """Run `action` once the module `name` has been imported: now, if it already has."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def import_torch() -> None:
    """With torch_npu installed and no CANN, a plain `import torch` fails. `doctor` must not."""
    variable = "TORCH_DEVICE_BACKEND_AUTOLOAD"
    if "torch" in sys.modules or variable in os.environ:
        return
    os.environ[variable] = "0"
    try:
        import torch
    finally:
        del os.environ[variable]
    try:
        torch._import_device_backends()
    except RuntimeError as error:
        warnings.warn(f"torch cannot load a device backend: {error.__cause__}", stacklevel=2)


def autoload() -> None:
    """With TORCH_FP8_ASCEND=1, follow the imports of torch_npu, transformers and torchao."""
    if os.environ.get("TORCH_FP8_ASCEND") == "1":
        after_import("torch_npu", lambda: importlib.import_module("torch_fp8_ascend"))
        _watch_libraries()


def vllm_plugin() -> None:
    """vLLM calls this in each of its processes."""
    if os.environ.get("TORCH_FP8_ASCEND") == "1":
        importlib.import_module("torch_fp8_ascend.integrations.vllm").install()


@functools.cache  # both the .pth file and torch's entry point get here
def _watch_libraries() -> None:
    # transformers' top module is lazy, and a program that only tokenises should not load torch.
    for module in ("transformers.modeling_utils", "torchao"):
        after_import(module, functools.partial(_integrate, module))


def _integrate(module: str) -> None:
    name = module.partition(".")[0]
    try:
        # The library is then half imported, and has only just imported torch.
        if getattr(importlib.import_module("torch").__spec__, "_initializing", False):
            raise RuntimeError("TORCH_FP8_ASCEND was set after Python started")
        importlib.import_module("torch_fp8_ascend").integrate(name)
    except Exception as error:  # the program asked for the library, which must still import
        warnings.warn(f"torch_fp8_ascend is off for {name}: {error!r}", stacklevel=2)
