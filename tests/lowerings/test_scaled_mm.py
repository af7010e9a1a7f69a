"""Compiled calls run our template and equal the eager op."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.compiling import compiled, kinds, run_compiled
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, as_v2, full, gemm_inputs, randn, scale
from tests.opinfos import op_db
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

each_op = pytest.mark.parametrize("op", op_db, ids=lambda op: op.name)


@pytest.mark.parametrize("op", op_db[2:], ids=lambda op: op.name)
def test_grouped_calls_trace(op):
    calls = [(sample.input, *sample.args) for sample in op.sample_inputs(DEVICE, E4M3)][::3]
    results, ran = run_compiled(lambda calls: [op.op(*args) for args in calls], calls)
    for result, args in zip(results, calls, strict=True):
        assert_matches(result, op.ref(*args))
    assert ran.count("eager") + ran.count("template") == sum(x.numel() > 0 for x in results)


@pytest.mark.parametrize("op", op_db[:2], ids=lambda op: op.name)
@pytest.mark.parametrize("share", range(4))
def test_every_sample(op, share):
    samples = list(op.sample_inputs(DEVICE, E4M3))[share::4]
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]

    def run_all(calls):  # one graph: compiling each alone takes several times as long
        return [op.op(*args, **kwargs) for args, kwargs in calls]

    with fp8.record() as lowered:
        results, ran = run_compiled(run_all, calls)
    for result, eager, (args, kwargs) in zip(results, run_all(calls), calls, strict=True):
        assert_matches(result, op.ref(*args, **kwargs))
        assert result.is_contiguous()
        if DEVICE != "cuda":  # there, a copied or realigned operand may change the tile
            assert_same_bits(result, eager)
    reasons = {entry.reason for entry in lowered if entry.path == "eager op"}
    assert all(re.search("a size is 0|a lone element|0-D CPU", reason) for reason in reasons)
    assert ran.count("template") == sum(entry.path == "template" for entry in lowered) > 0


@each_op
def test_errors_keep_their_messages(op):
    for bad in op.error_inputs(DEVICE):
        args = bad.sample_input.input, *bad.sample_input.args
        with pytest.raises(RuntimeError, match=bad.error_regex):
            compiled(lambda *args: op.op(*args))(*args)


@pytest.mark.parametrize("out_dtype", [FP32, E5M2])
def test_out_overloads(out_dtype):
    def both(tensors, rescale, first, second):
        torch._scaled_mm(*tensors, None, rescale, out=first)
        torch._scaled_mm_v2(*as_v2(*tensors), out=second)

    tensors, rescale = gemm_inputs(24, 48, 80), scale(1)
    outs = [full((24, 48), "nan", out_dtype) for _ in range(2)]
    _, ran = run_compiled(both, tensors, rescale, *outs)
    assert_matches(outs[0], oracle.scaled_mm(*tensors, None, rescale, out_dtype))
    assert_matches(outs[1], oracle.scaled_mm(*tensors, out_dtype=out_dtype))
    assert ran.count("template") == 2


def test_the_functional_api():
    def linear(a, b, scale_a, scale_b):
        return F.scaled_mm(a, b, scale_a, F.ScalingType.RowWise, scale_b, F.ScalingType.RowWise)

    tensors = gemm_inputs(24, 48, 80)
    result, ran = run_compiled(linear, *tensors)
    assert_matches(result, oracle.scaled_mm(*tensors, out_dtype=BF16))
    assert_same_bits(result, linear(*tensors))
    assert ran == ["template"]


def test_inputs_computed_in_the_graph():
    def layer(x, w, packed):
        a, b = x.relu().to(E4M3), (w * 2).to(E5M2)
        half = torch.full((1,), 0.5, device=x.device)
        return torch._scaled_mm(a[8:], b, packed[:16] * 2, half, packed[16:], out_dtype=FP32)

    x, w, packed = randn(24, 64), randn(64, 48), scale(16 + 48)
    result, ran = run_compiled(layer, x, w, packed)
    a, b = x.relu().to(E4M3)[8:], (w * 2).to(E5M2)
    expected = oracle.scaled_mm(a, b, packed[:16] * 2, full((), 0.5), packed[16:], None, FP32)
    assert_matches(result, expected)
    assert ran[-1] == "template"


def test_dynamic_shapes_share_one_graph():
    counter = CompileCounterWithBackend("inductor")
    layer = compiled(
        lambda *x: torch._scaled_mm(*x, out_dtype=FP16).abs(), dynamic=True, backend=counter
    )
    for m, n, k in ((5, 48, 64), (17, 80, 32), (200, 272, 544)):
        tensors = *gemm_inputs(m, n, k), randn(n)
        with launches() as names:
            result = layer(*tensors)
        expected = oracle.scaled_mm(*tensors, out_dtype=FP16)
        assert_matches(result, expected._replace(value=abs(expected.value)))
        assert kinds(names) == ["template"]
    assert counter.frame_count == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_an_m_that_depends_on_data():
    def first_rows(count, a, b, scale_a, scale_b):
        rows = count.item()
        torch._check(rows >= 0)
        torch._check(rows <= a.shape[0])
        return torch._scaled_mm(a[:rows], b, scale_a[:rows], scale_b, out_dtype=FP32)

    layer, tensors = compiled(first_rows), gemm_inputs(40, 48, 64)
    for rows in (33, 1, 0):
        a, b, scale_a, scale_b = tensors
        expected = oracle.scaled_mm(a[:rows], b, scale_a[:rows], scale_b, out_dtype=FP32)
        assert_matches(layer(torch.tensor(rows), *tensors), expected)


def test_offsets_past_2_to_the_31():
    spread = torch.empty(2**31 + 2**29, dtype=torch.uint8, device=DEVICE)
    a, *rest = gemm_inputs(32, 48, 64)
    big = spread.as_strided((32, 64), (2**26 + 2**23, 1)).copy_(a.view(torch.uint8)).view(E4M3)
    result, ran = run_compiled(lambda *x: torch._scaled_mm(*x), big, *rest)
    assert_matches(result, oracle.scaled_mm(a, *rest))
    assert ran == ["template"]


def test_max_autotune_chooses_among_the_table(monkeypatch):
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    offered = []
    stock = AlgorithmSelectorCache.lookup

    def lookup(self, choices, *args, **kwargs):
        offered.extend(choice.info_dict()["tile_shape"] for choice in choices)
        if DEVICE == "cpu":  # interpreted kernels are not worth timing
            return dict.fromkeys(choices, 1.0)
        return stock(self, choices, *args, **kwargs)

    monkeypatch.setattr(AlgorithmSelectorCache, "lookup", lookup)
    tensors = gemm_inputs(72, 144, 160)
    options = {"max_autotune": True, "precompilation_timeout_seconds": 60 * (DEVICE == "cuda")}
    layer = compiled(lambda *x: torch._scaled_mm(*x, out_dtype=FP32).neg(), options=options)
    expected = oracle.scaled_mm(*tensors, out_dtype=FP32)
    assert_matches(layer(*tensors), expected._replace(value=-expected.value))
    with launches() as names:
        layer(*tensors)
    assert kinds(names) == ["template"] and len(set(offered)) > 1


def test_switching_never_serves_the_other_sides_code():
    """Both Dynamo's cache in memory and Inductor's on disk."""
    tensors = *gemm_inputs(32, 48, 64)[:2], scale(1, 1), scale(1, 1)
    layer = compiled(lambda *x: torch._scaled_mm(*x, out_dtype=BF16))
    for on in (False, True, False, True):
        (fp8.enable if on else fp8.disable)(DEVICE)
        with launches() as names:
            layer(*tensors)
        assert kinds(names) == ["template"] * on


def test_export_keeps_the_aten_op():
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return torch._scaled_mm(*tensors, out_dtype=BF16)

    graph = torch.export.export(Layer(), gemm_inputs(24, 48, 80)).graph
    assert [n.target for n in graph.nodes if n.op == "call_function"] == [
        torch.ops.aten._scaled_mm.default
    ]
