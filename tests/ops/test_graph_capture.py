"""Our ops in a captured graph, as a server runs them: one warm-up call, a capture, many replays."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.compiling import compiled
from tests.devices import DEVICE
from tests.inputs import BF16, DEEPSEEK, block_call, gemm_inputs, grouped_call, randn
from torch_fp8_ascend.testing.buffers import raw

pytestmark = pytest.mark.npu


def captured(function, *args):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        results = function(*args)
    return graph, tree_leaves(results)


def assert_replays(function, first, second):
    """A graph of the first call, given the second call's data, gives the second call's results."""
    stale = tree_leaves(function(*first))
    graph, results = captured(function, *first)
    for static, new in zip(first, second, strict=True):
        raw(static).copy_(raw(new))
    graph.replay()
    for result, right in zip(results, tree_leaves(function(*second)), strict=True):
        assert_same_bits(result, right)
    assert not torch.equal(raw(results[0]), raw(stale[0]))


def scaled_mm(a, b, scale_a, scale_b, bias=None):
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=BF16)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: (*gemm_inputs(24, 48, 80), randn(48, dtype=BF16)),
        lambda: gemm_inputs(2, 16, 8192),
        lambda: block_call(1, (5, 140, 160), DEEPSEEK),
    ],
    ids=["rowwise", "split sum", "blocks"],
)
def test_scaled_mm(draw):
    assert_replays(scaled_mm, draw(), draw())


@pytest.mark.parametrize(
    ("name", "value", "path"), [("BACKEND", "vendor", "vendor"), ("FORCE", "torch", "torch")]
)
def test_the_other_paths(monkeypatch, name, value, path):
    monkeypatch.setenv(f"TORCH_FP8_ASCEND_{name}", value)
    with fp8.record() as notes:
        assert_replays(scaled_mm, gemm_inputs(24, 48, 80), gemm_inputs(24, 48, 80))
    assert {note.path for note in notes} == {path}


def test_a_grouped_gemm_follows_its_new_offsets():
    calls = (grouped_call(1, "m", x, (24, 32, 64), ("rowwise",) * 2) for x in ((7, 17), (20, 4)))
    assert_replays(torch._scaled_grouped_mm, *calls)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "1x128", "1x32"])
def test_quantize(recipe):
    assert_replays(lambda x: fp8.quantize(x, recipe), [randn(5, 256)], [randn(5, 256) * 3])


@pytest.mark.parametrize("prepare", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_a_model(prepare):
    layers = torch.nn.Linear(64, 32), torch.nn.SiLU(), torch.nn.Linear(32, 48)
    model = torch.nn.Sequential(*layers).to(DEVICE, BF16)
    fp8.nn.convert(model)
    assert isinstance(model[0], fp8.nn.Linear)
    with torch.no_grad():
        assert_replays(prepare(model), [randn(5, 64, dtype=BF16)], [randn(5, 64, dtype=BF16)])


def test_a_capture_runs_nothing_and_each_replay_runs_once():
    count = torch.zeros(1, device=DEVICE)
    graph, (doubled,) = captured(lambda: count.add_(1) * 2)
    assert count.item() == 0
    graph.replay()
    graph.replay()
    assert (count.item(), doubled.item()) == (2, 4)


@pytest.mark.double
@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: torch.tensor(1.0, device=x.device),
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
    ],
    ids=["item", "to host", "mask", "from host", "device", "stream"],
)
def test_the_host_cannot_wait_during_a_capture(wait):
    x = randn(4)
    with pytest.raises(RuntimeError, match="cannot wait during a capture"):
        captured(wait, x)
    wait(x)
