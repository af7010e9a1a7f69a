"""How a call reaches the device: its stream, memory and compilations."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.devices import DEVICE, ON_DOUBLE, needs_hardware
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    FP4,
    MX,
    NV,
    block_call,
    gemm_inputs,
    grouped_call,
    randn,
)
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.runtime import launch_cache
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

backend = torch.get_device_module(DEVICE)


def plain_call(layout):
    return "_scaled_mm", *gemm_inputs(24, 48, 80, layouts=(layout, layout)), randn(48), None, BF16


CALLS = {
    **{x: functools.partial(plain_call, x) for x in ("k_major", "mn_major", "odd_offset")},
    "128-block": lambda: ("_scaled_mm", *block_call(1, (24, 48, 160), DEEPSEEK, reverse=True)),
    "MX": lambda: ("_scaled_mm", *block_call(1, (24, 48, 160), MX, "pairs")),
    "NVFP4": lambda: (
        "_scaled_mm",
        *block_call(1, (24, 48, 160), NV, "swizzled", (FP4, FP4)),
        None,
        None,
        BF16,
    ),
    "grouped": lambda: (
        "_scaled_grouped_mm",
        *grouped_call(1, "m", (4, 20), (24, 48, 160), MX, "swizzled"),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_allocates_only_its_output_and_never_syncs(monkeypatch, name):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and op.namespace == "aten":
                ops.append(op)
            return op(*args, **kwargs or {})

    class Kernel:  # the interpreter itself copies tensors
        def __getitem__(self, grid):
            return lambda **arguments: ops.append("launch")

    ops = []
    monkeypatch.setattr("torch_fp8_ascend.kernels.gemm.builder.assemble", lambda *_, **__: Kernel())
    monkeypatch.setattr(launch_cache, "entries", {})
    op, *call = CALLS[name]()
    kernel = torch.library.get_kernel(f"aten::{op}", torch._C._dispatch_key_for_device(DEVICE))
    with Seen():
        for _ in range(2):
            kernel.call_boxed(torch._C._dispatch_keys(call[0]) & backend_only(), *call)
    allocation = [torch.ops.aten.new_empty.default]  # on a GPU, a replay skips the dispatcher
    assert ops == [*allocation, "launch", *allocation * (DEVICE != "cuda"), "launch"]


def backend_only():
    return torch._C.DispatchKeySet(
        torch._C._parse_dispatch_key(torch._C._dispatch_key_for_device(DEVICE))
    )


@needs_hardware
def test_a_new_m_reuses_a_compiled_kernel(monkeypatch):
    def run(launch, options):
        stock(launch, options)
        binaries.add(launch.compiled)

    stock, binaries = Launch.run, set()
    monkeypatch.setattr(Launch, "run", run)
    monkeypatch.setattr(launch_cache, "entries", {})
    for m in range(2, 17):
        torch._scaled_mm(*gemm_inputs(m, 64, 64))
    assert len(binaries) == 1 and None not in binaries


@needs_hardware
def test_graph_capture():
    """Capture fails on any host sync, and on a launch to any stream but the current one."""
    call = *gemm_inputs(48, 256, 512), randn(256), None, BF16
    torch._scaled_mm(*call)
    graph = backend.CUDAGraph() if DEVICE == "cuda" else backend.NPUGraph()
    with backend.graph(graph):
        result = torch._scaled_mm(*call)
    call[0].view(torch.uint8).copy_(randn(48, 512, dtype=E4M3).view(torch.uint8))
    graph.replay()
    assert_matches(result, oracle.scaled_mm(*call))


@needs_hardware
def test_an_output_past_2_to_the_31_elements():
    a, b, scale_a, scale_b = gemm_inputs(2**16 + 128, 2**15, 32)
    result = torch._scaled_mm(a, b, scale_a, scale_b)
    assert_matches(result[-200:], oracle.scaled_mm(a[-200:], b, scale_a[-200:], scale_b))


@pytest.mark.npu
def test_runs_on_the_tensors_device_and_its_current_stream():
    if backend.device_count() < 2:
        pytest.skip("needs two NPUs")
    call = [tensor.to("npu:1") for tensor in gemm_inputs(16, 32, 64)]
    stream = backend.Stream("npu:1")
    with backend.stream(stream), backend.device(0):
        result = torch._scaled_mm(*call)
        assert backend.current_device() == 0
    stream.synchronize()
    assert_matches(result, oracle.scaled_mm(*call))
    if ON_DOUBLE:
        import npu_double

        assert npu_double.launches[-1][-2:] == (1, stream.stream_id)
