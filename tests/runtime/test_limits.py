"""What cannot be run is refused at once, on every entry."""

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, scale
from torch_fp8_ascend.cli import main

LIMIT = 2**31 - 2**20
LONG = LIMIT + 1


def zeros(*shape, dtype=E4M3):
    """It takes no memory, but a copy or a result would take far too much."""
    one = torch.zeros(dtype.itemsize, dtype=torch.uint8, device=DEVICE).view(dtype)
    return one.expand(shape)


def gemm(a, b, one):
    return torch._scaled_mm(a, b, one, one, out_dtype=BF16)


def grouped(a, b, one):
    return torch._scaled_grouped_mm(a, b, one, one)


ENTRIES = {
    "M": lambda: gemm(zeros(LONG, 64), zeros(64, 64), scale()),
    "N": lambda: gemm(zeros(64, 64), zeros(64, LONG), scale()),
    "K": lambda: gemm(zeros(64, LONG), zeros(LONG, 64), scale()),
    "grouped": lambda: grouped(zeros(2, LONG, 64), zeros(2, 64, 64), scale()),
    "groups": lambda: grouped(zeros(LONG, 64, 64), zeros(LONG, 64, 64), scale()),
    "GEMV": lambda: fp8.fp8fp8bf16_fast_gemv(zeros(1, 64), zeros(LONG, 64), scale(), scale()),
    "GEMV's batch": lambda: fp8.bf16fp8bf16_fast_gemv(
        zeros(2**16, 2**15, 64, dtype=BF16), zeros(64, 64), scale()
    ),
    "quantize's rows": lambda: fp8.quantize(zeros(2**16, 2**15, 64, dtype=BF16), "1x128"),
    "quantize's K": lambda: fp8.quantize(zeros(64, LONG, dtype=BF16), "rowwise"),
    "transpose": lambda: fp8.quantize_with_transpose(zeros(LONG, 64, dtype=BF16), "tensorwise"),
    "dequantize": lambda: fp8.dequantize(zeros(LONG, 64), scale(), BF16),
    "compiled": lambda: compiled(gemm)(zeros(LONG, 64), zeros(64, 64), scale()),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_size_past_the_limit(entry):
    with launches() as kernels, pytest.raises(RuntimeError, match=f"at most {LIMIT} long"):
        ENTRIES[entry]()
    assert not kernels


def test_a_dynamic_size_that_grows_past_the_limit():
    function = compiled(gemm, dynamic=True)
    function(zeros(40, 64), zeros(64, 32), scale())
    with pytest.raises(RuntimeError, match=f"at most {LIMIT} long"):
        function(zeros(LONG, 64), zeros(64, 32), scale())


@pytest.mark.npu
def test_tune_says_that_it_cannot_capture_graphs(monkeypatch, capsys):
    scale()  # torch_npu reads the setting once, at its first op
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    assert main(["tune", "16x16x16"]) == 1 and "TASK_QUEUE_ENABLE=1" in capsys.readouterr().err
