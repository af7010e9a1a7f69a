"""The suite runs on one device per process: an NPU or its double, else CUDA, else the CPU."""

import gc
import os
from unittest import mock

import pytest
import torch

from tests.devices import DEVICE, ON_DOUBLE

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import torch_fp8_ascend as fp8
from torch_fp8_ascend.runtime import verdicts

if DEVICE == "cpu":
    from tests.quick_interpreter import make_quick

    make_quick()

# With torch loaded, the default collects so often that it takes a good share of the suite's time.
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """A graph served from an earlier run's cache would skip the lowering under test."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def no_timing_of_guards():
    """For a log line, Dynamo flushes the CPU's caches and times each new set of guards."""
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        yield


@pytest.fixture(scope="session", autouse=True)
def first_paths():
    """No fault may hide behind a fallback. The tests of the self-checks turn them on again."""
    with mock.patch.object(verdicts, "verdict", lambda device, check: verdicts.PASSED):
        yield


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "triton")  # the tests of routing unset it
    torch.manual_seed(0)
    fp8.enable(DEVICE)


def pytest_collection_modifyitems(config, items):
    """Tests for another rig are deselected, not skipped: `make test` runs every rig."""
    unmet = {"npu": ["cuda"], "cuda": ["npu", "no_cuda"], "cpu": ["npu", "cuda", "accelerator"]}[
        DEVICE
    ]
    unmet += [] if ON_DOUBLE else ["double"]
    unmet += [] if config.option.markexpr == "vllm" else ["vllm"]
    other_rig = [item for item in items if any(map(item.get_closest_marker, unmet))]
    config.hook.pytest_deselected(items=other_rig)
    items[:] = [item for item in items if item not in other_rig]
