"""The device under test, and a record of the Triton kernels that run on it."""

import contextlib
import dataclasses
import importlib.util
from unittest import mock

import pytest
import torch

accelerator = torch.accelerator.current_accelerator(check_available=True)
DEVICE = accelerator.type if accelerator else "cpu"
ON_DOUBLE = DEVICE == "npu" and importlib.util.find_spec("npu_double") is not None
INTERPRETED = DEVICE == "cpu" or ON_DOUBLE

needs_hardware = pytest.mark.skipif(INTERPRETED, reason="needs a real NPU or GPU")


@contextlib.contextmanager
def launches():
    """Yields the names of the Triton kernels launched, as Triton and Inductor see them."""
    names = []

    def spy_on(launcher):
        method = "run" if hasattr(launcher, "run") else "__call__"
        stock = getattr(launcher, method)

        def run(self, *args, **kwargs):
            names.append(self.fn.__name__ if hasattr(self, "fn") else self.name)
            return stock(self, *args, **kwargs)

        return mock.patch.object(launcher, method, run)

    if INTERPRETED:
        from triton.runtime.interpreter import GridExecutor

        launchers = [GridExecutor]
    else:
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        from triton import JITFunction

        from torch_fp8_ascend.kernels.launch import Replay

        subclasses = [cls for cls in CachingAutotuner.__subclasses__() if "run" in vars(cls)]
        direct = [cls for cls in Replay.__subclasses__() if "__call__" in vars(cls)]
        launchers = [JITFunction, CachingAutotuner, *subclasses, *direct]
    with contextlib.ExitStack() as spies:
        for launcher in launchers:
            spies.enter_context(spy_on(launcher))
        yield names


def refusal(function, *args, **kwargs):
    """The text of the error that a call must raise before any launch."""
    with launches() as kernels, pytest.raises(ValueError) as caught:
        function(*args, **kwargs)
    assert not kernels
    return str(caught.value)


def set_target(monkeypatch, target=None, **changes):
    """For one test, the device poses as another chip, or as itself with some facts changed."""
    from torch_fp8_ascend import backends

    target = target or backends.target_for(torch.empty(0, device=DEVICE).device)
    target = dataclasses.replace(target, **changes)
    monkeypatch.setattr(backends, "target_for", lambda device: target)
    return target
