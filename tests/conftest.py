"""The suite runs on one device per process: an NPU or its double, else CUDA, else the CPU."""

import os

import pytest
import torch

from tests.devices import DEVICE

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import torch_fp8_ascend as fp8


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """A graph served from an earlier run's cache would skip the lowering under test."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True)
def enabled():
    torch.manual_seed(0)
    fp8.enable(DEVICE)


def pytest_collection_modifyitems(config, items):
    """Tests for another rig are deselected, not skipped: `make test` runs every rig."""
    unmet = {"npu": ["cuda"], "cuda": ["npu"], "cpu": ["npu", "cuda", "accelerator"]}[DEVICE]
    other_rig = [item for item in items if any(map(item.get_closest_marker, unmet))]
    config.hook.pytest_deselected(items=other_rig)
    items[:] = [item for item in items if item not in other_rig]
