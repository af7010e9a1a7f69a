"""`enable`, `disable` and `integrate`."""

import sys

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.devices import DEVICE, launches
from tests.inputs import BF16, gemm_inputs, scale


def is_ours():
    with launches() as kernels:
        torch._scaled_mm(*gemm_inputs(16, 32, 64)[:2], scale(1), scale(1), out_dtype=BF16)
    return bool(kernels)


def test_both_are_idempotent():
    for switch, ours in ((fp8.enable, True), (fp8.disable, False), (fp8.enable, True)):
        for device in (DEVICE, torch.device(DEVICE, 0)):
            switch(device)
            assert is_ours() == ours


def test_a_with_block_restores_what_it_found():
    with fp8.enable(DEVICE):
        assert is_ours()
    assert is_ours()
    fp8.disable(DEVICE)
    with pytest.raises(KeyError), fp8.enable(DEVICE):
        assert is_ours()
        raise KeyError
    assert not is_ours()


def test_an_unknown_device():
    with pytest.raises(ValueError, match="device must be 'npu', 'cuda' or 'cpu', but got 'xpu'"):
        fp8.enable("xpu")


def test_a_library_that_is_unknown_or_absent(monkeypatch):
    with pytest.raises(ValueError, match="name must be 'transformers' or 'torchao', but got 'jax'"):
        fp8.integrate("jax")
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torchao"):
        fp8.integrate("torchao")
