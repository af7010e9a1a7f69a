"""Start-up hooks. They sit outside the package because importing it takes over the NPU's ops."""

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
    """With TORCH_FP8_ASCEND=1, import the package as soon as torch_npu is in."""
    if os.environ.get("TORCH_FP8_ASCEND") == "1":
        after_import("torch_npu", lambda: importlib.import_module("torch_fp8_ascend"))
