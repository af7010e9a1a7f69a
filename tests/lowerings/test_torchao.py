"""The graphs that torchao really sends."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.inference import Float8MMConfig
from torchao.quantization import Float8Tensor, PerRow, PerTensor
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

from tests.comparing import assert_same_bits
from tests.compiling import compiled, count_launches, run_compiled
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, gemm_inputs, randn
from torch_fp8_ascend.testing.formats import values


def test_rowwise_backward_is_one_kernel():
    def grad_input(a, b, scale_a, scale_b):
        one = a.new_full((1,), 1, dtype=torch.float32)
        product = torch._scaled_mm(a, b, one, one, out_dtype=BF16)
        return (product * (scale_a.reciprocal() * scale_b.reciprocal())).bfloat16()

    a, b, *scales = gemm_inputs(40, 48, 64)
    call = a, b, *(torch.exp2(scale.log2().floor()) for scale in scales)
    result, count = count_launches(grad_input, *call)
    assert_same_bits(result, grad_input(*call))
    assert count == 1


@pytest.mark.parametrize(
    ("granularity", "m", "expected"),
    [(PerRow, 4, 1), (PerTensor, 4, 1), (PerRow, 40, 2), (PerTensor, 40, 2), (PerTensor, 600, 3)],
)
def test_inference(granularity, m, expected):
    weight = Float8Tensor.from_hp(
        randn(48, 64, dtype=BF16),
        granularity=granularity(),
        mm_config=Float8MMConfig(use_fast_accum=True),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=granularity()),
    )
    call = randn(2, m // 2, 64, dtype=BF16), weight, randn(48, dtype=BF16)
    result, count = count_launches(lambda *call: F.linear(*call).relu(), *call)
    assert_same_bits(result, F.linear(*call).relu())
    assert count == expected


@pytest.mark.accelerator  # on the CPU, Inductor passes the 0-D scales by value
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_training_matches_eager_in_no_more_launches(monkeypatch, recipe):
    model = torch.nn.Sequential(torch.nn.Linear(64, 48, bias=False)).to(DEVICE, BF16)
    convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))
    x, grad = randn(2, 16, 64, dtype=BF16), randn(2, 16, 48, dtype=BF16)

    def step(wrap):
        twin, given = copy.deepcopy(model), x.clone().requires_grad_()
        with launches() as kernels:
            out = wrap(twin)(given)
            out.backward(grad)
        return [values(tensor) for tensor in (out, given.grad, twin[0].weight.grad)], len(kernels)

    (fused, count), (eager, _) = step(compiled), step(lambda twin: twin)
    torch.testing.assert_close(fused, eager, rtol=2**-7, atol=2**-7)
    assert count == 9 or (DEVICE, recipe) != ("npu", "rowwise")
    monkeypatch.setenv("TORCH_FP8_ASCEND_FUSION", "0")
    assert 3 < count <= step(compiled)[1]


@pytest.mark.accelerator
def test_rowwise_training_on_a_second_batch_size():
    """Its amax down the columns then has a dynamic length."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 48, bias=False)).to(DEVICE, BF16)
    convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name("rowwise"))

    def step(layer, x, grad):
        out = layer(x)
        return list(map(values, (out, *torch.autograd.grad(out, (x, model[0].weight), grad))))

    layer = compiled(model)
    for m in (80, 96, 528):
        call = randn(m, 64, dtype=BF16).requires_grad_(), randn(m, 48, dtype=BF16)
        torch.testing.assert_close(step(layer, *call), step(model, *call), rtol=2**-7, atol=2**-7)


def test_mx_operands_that_the_graph_itself_quantises():
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    def layer(x, w):
        (scale_a, a), (scale_b, b) = (
            to_mx(tensor, E4M3, 32, ScaleCalculationMode.RCEIL) for tensor in (x, w)
        )
        return torch._scaled_mm(a, b.t(), to_blocked(scale_a), to_blocked(scale_b), out_dtype=BF16)

    call = randn(32, 128), randn(48, 128)
    result, ran = run_compiled(layer, *call)
    assert_same_bits(result, layer(*call))
    assert ran[-1] == "template"
