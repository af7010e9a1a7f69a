"""Our template beside the rest of torch_npu's Inductor backend."""

import pytest
import torch

from tests.comparing import assert_same_bits
from tests.compiling import run_compiled
from tests.devices import ON_DOUBLE
from tests.inputs import BF16, E4M3, FP32, gemm_inputs, randn, scale
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

pytestmark = pytest.mark.npu


def test_both_code_generators_feed_the_template():
    def layer(x, b, scale_a, scale_b):
        return torch._scaled_mm(x.relu().to(E4M3), b, scale_a, scale_b, out_dtype=FP32)

    def normalised(*tensors):
        return torch._scaled_mm(*tensors, out_dtype=FP32).softmax(-1)

    if ON_DOUBLE:
        import npu_double

        npu_double.generators.clear()
    x, (a, *rest) = randn(24, 80), gemm_inputs(24, 48, 80)
    result, ran = run_compiled(lambda a, *rest: layer(a.float(), *rest), x.to(E4M3), *rest)
    assert_matches(result, oracle.scaled_mm(x.relu().to(E4M3), *rest, out_dtype=FP32))
    assert ran == ["poi", "template"]
    result, ran = run_compiled(normalised, a, *rest)
    torch.testing.assert_close(result.cpu(), normalised(a, *rest).cpu())
    assert ran == ["template", "per"]
    if ON_DOUBLE:  # the main one gives up on a kernel that reads FP8
        assert npu_double.generators == ["no-linear", "main"]


def test_stock_inductor_is_unchanged_on_other_devices():
    call = *(x.cpu() for x in gemm_inputs(32, 48, 64)[:2]), torch.tensor(0.5), torch.tensor(3.0)
    result, ran = run_compiled(lambda *x: torch._scaled_mm(*x, out_dtype=BF16), *call)
    assert_same_bits(result, torch._scaled_mm(*call, out_dtype=BF16))
    assert ran == []


def test_a_backward_pass_with_mixed_operands():
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, s):
            ctx.save_for_backward(w, s)
            return torch._scaled_mm(x.to(E4M3), w.t(), s, s, out_dtype=FP32)

        @staticmethod
        def backward(ctx, grad):
            w, s = ctx.saved_tensors
            return torch._scaled_mm(grad.to(torch.float8_e5m2), w, s, s, out_dtype=FP32), None, None

    x, w, s, grad = (
        randn(24, 80).requires_grad_(),
        randn(48, 80, dtype=E4M3),
        scale(),
        randn(24, 48),
    )
    result, _ = run_compiled(lambda *args: Linear.apply(*args), x, w, s)
    result.backward(grad)
    assert_matches(x.grad, oracle.scaled_mm(grad.to(torch.float8_e5m2), w, s, s, out_dtype=FP32))
