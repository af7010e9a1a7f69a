"""`integrate("torchao")`. Each GEMM is checked in float64, on operands quantised independently."""

import contextlib

import numpy as np
import pytest
import torch
from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear
from torchao.prototype.moe_training import (
    _to_fp8_rowwise_then_scaled_grouped_mm,
    _to_mxfp8_then_scaled_grouped_mm,
)
from torchao.prototype.moe_training.config import Float8TrainingOpConfig, MXFP8TrainingOpConfig
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Float8WeightOnlyConfig,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    quantize_,
)

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, launches, set_target
from tests.inputs import BF16, E4M3
from tests.nn.models import uneven
from torch_fp8_ascend import patches
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

BLOCKS = [PerBlock([1, 128]), PerBlock([128, 128])]
RCEIL, FLOOR = ScaleCalculationMode.RCEIL, ScaleCalculationMode.FLOOR


@pytest.fixture(autouse=True)
def integrated():
    fp8.integrate("torchao")


@contextlib.contextmanager
def only_our_kernels(gemms):
    """None of torchao's Triton runs, so `make ascend-check` has none of it to compile."""
    with fp8.record() as calls, launches() as kernels:
        yield
    assert [call.path for call in calls if "_mm" in call.op or "linear" in call.op] == [
        "triton"
    ] * gemms
    assert kernels and not [name for name in kernels if "triton_" in name or "blockwise" in name]


def quantised(x, recipe):
    """Codes, and a scale for each. `recipe` is a name, or one of torchao's rules for MX."""
    x = x.detach().cpu().contiguous()
    if isinstance(recipe, str):
        data, grid = oracle.quantize(x, recipe, E4M3)
        return data, np.broadcast_to(oracle.per_element(grid, recipe, x.shape), x.shape)
    scale, data = to_mx(x, E4M3, 32, recipe)
    return values(data), values(scale).repeat(32, -1)


def assert_product(got, a, b_t):
    sums = oracle.sums_on(got.device, E4M3, a[0].shape[1], fast=True)
    total = oracle.product(a[0], b_t[0], a[1], b_t[1], sums)
    assert_matches(got.detach(), oracle.finished(*total, 0.0, None, BF16))


def layer_of(kind, k, n, **options):
    layer = kind(k, n, bias=False, **options).to(DEVICE, BF16)
    layer.weight.data = uneven(n, k) / 16
    return layer


def stored(tensor):
    """What a Float8Tensor holds."""
    (rows, columns), scale = tensor.block_size[-2:], values(tensor.scale)
    return values(tensor.qdata), scale.repeat(rows, -2).repeat(columns, -1)


def dynamic(granularity):
    options = {"granularity": granularity, "set_inductor_config": False}
    return Float8DynamicActivationFloat8WeightConfig(**options)


@pytest.mark.parametrize("granularity", [PerTensor(), PerRow(), BLOCKS], ids=["tensor", "row", "block"])  # fmt: skip
def test_inference(granularity):
    layer, x = layer_of(torch.nn.Linear, 256, 384), uneven(1, 6, 256)
    quantize_(layer, config := dynamic(granularity))
    with only_our_kernels(gemms=1):
        got = layer(x)
    rows = type(layer.weight).from_hp(x[0].cpu(), granularity=config.granularity[0])
    assert_product(got[0], stored(rows), stored(layer.weight))


@pytest.mark.parametrize("granularity", [PerTensor(), PerRow(), PerGroup(128)], ids=str)
def test_weight_only_inference_expands_no_weight(granularity):
    layer, x = layer_of(torch.nn.Linear, 256, 128), uneven(3, 256)
    quantize_(layer, Float8WeightOnlyConfig(granularity=granularity, set_inductor_config=False))
    with only_our_kernels(gemms=1):
        got = layer(x)
    data, scales = stored(layer.weight)
    assert_matches(
        got, oracle.finished(*oracle.product(values(x), data, 1.0, scales), 0, None, BF16)
    )


def step(function, x, weight, grad):
    x = x.clone().requires_grad_()
    out = function(x)
    return out, *torch.autograd.grad(out, (x, weight), grad)


def assert_step(results, x, weight, grad, rows, weights):
    assert_product(results[0], quantised(x, rows), quantised(weight, weights))
    assert_product(results[1], quantised(grad, rows), quantised(weight.t(), weights))
    assert_product(results[2], quantised(grad.t(), rows), quantised(x.t(), rows))


@pytest.mark.parametrize(
    ("kind", "options", "sizes", "rows", "weights"),
    [
        (Float8BlockwiseLinear, {}, (128, 256, 384), "1x128", "128x128"),
        (Float8BlockwiseLinear, {"use_triton": True}, (256, 128, 128), "1x128", "128x128"),
        (MXFP8Linear, {}, (32, 96, 64), RCEIL, RCEIL),
        (MXFP8Linear, {"scale_calculation_mode": FLOOR}, (64, 96, 32), FLOOR, FLOOR),
    ],
)
def test_training(kind, options, sizes, rows, weights):
    m, k, n = sizes
    layer, x, grad = layer_of(kind, k, n, **options), uneven(m, k), uneven(m, n)
    with only_our_kernels(gemms=3):
        results = step(layer, x, layer.weight, grad)
    assert_step(results, x, layer.weight, grad, rows, weights)


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("kind", "size", "rows", "weights"),
    [(Float8BlockwiseLinear, 128, "1x128", "128x128"), (MXFP8Linear, 64, RCEIL, RCEIL)],
)
def test_compiled_training(kind, size, rows, weights):
    layer, x, grad = layer_of(kind, size, size), uneven(size, size), uneven(size, size)
    with fp8.record() as calls:
        results = step(compiled(layer), x, layer.weight, grad)
    assert sum(call.path == "template" for call in calls) == 3
    assert_step(results, x, layer.weight, grad, rows, weights)


@pytest.mark.parametrize(
    ("config", "recipe", "ends"),
    [
        (Float8TrainingOpConfig(), "rowwise", [7, 7, 40]),
        (MXFP8TrainingOpConfig(), RCEIL, [32, 32, 96]),
        (MXFP8TrainingOpConfig(scale_calculation_mode=FLOOR, pad_token_groups_for_grouped_mm=True), FLOOR, [32, 32, 64]),
    ],
    ids=["rowwise", "MX", "MX, padded"],
)  # fmt: skip
def test_training_experts(config, recipe, ends):
    experts, weight = torch.nn.Module(), uneven(3, 96, 64) / 16
    experts.weight = torch.nn.Parameter(weight.clone())
    quantize_(experts, config, filter_fn=lambda module, name: True)
    x, grad, offs = uneven(ends[-1], 64), uneven(ends[-1], 96), torch.tensor(ends).int().to(DEVICE)
    grad[: ends[0]] /= 2**20  # one scale for all groups would round this one to zero

    def forward(x):
        return torch._grouped_mm(x, experts.weight.transpose(1, 2), offs=offs)

    with only_our_kernels(gemms=3):
        out, of_x, of_weight = step(forward, x, experts.weight, grad)
    assert not of_weight[1].any()
    for expert, rows in (0, slice(ends[0])), (2, slice(*ends[1:])):
        results = out[rows], of_x[rows], of_weight[expert]
        assert_step(results, x[rows], weight[expert], grad[rows], recipe, recipe)


def test_rows_past_the_last_group_reach_no_gradient():
    x, grad, weight = uneven(32, 32), uneven(32, 16), uneven(1, 16, 32).requires_grad_()
    x[20:], grad[20:], offs = torch.nan, torch.inf, torch.tensor([20]).int().to(DEVICE)

    def forward(x):
        return _to_fp8_rowwise_then_scaled_grouped_mm(x, weight.mT, offs, BF16, E4M3, False)

    operands = (quantised(y[:20].t(), "rowwise") for y in (grad, x))
    assert_product(step(forward, x, weight, grad)[2][0], *operands)


@pytest.mark.no_cuda
def test_a_disabled_device_gets_torchaos_own_refusals():
    fp8.disable(DEVICE)
    x, offs = uneven(32, 32), torch.tensor([32]).int().to(DEVICE)
    with pytest.raises(AssertionError, match="requires CUDA compute capability"):
        quantize_(layer_of(torch.nn.Linear, 32, 32), dynamic(PerRow()))
    with pytest.raises(AssertionError, match="Only support SM90"):
        Float8BlockwiseLinear(128, 128)
    with pytest.raises(AssertionError, match="needs triton"):
        layer_of(MXFP8Linear, 32, 32)(x)
    with pytest.raises(AssertionError, match="SM100"):
        _to_mxfp8_then_scaled_grouped_mm(x, x[None].mT, offs)


@pytest.mark.npu
def test_a_910b_is_refused_by_name(monkeypatch):
    set_target(monkeypatch, name="Ascend 910B", fp8="emulated")
    with pytest.raises(RuntimeError, match="the Ascend 910B has none: train in bf16"):
        quantize_(layer_of(torch.nn.Linear, 32, 32), dynamic(PerRow()))
    with pytest.raises(RuntimeError, match="the Ascend 910B has none"):
        layer_of(MXFP8Linear, 32, 32)(uneven(32, 32))


def test_a_module_that_lacks_a_name_is_left_whole(monkeypatch):
    from torchao.quantization import quant_api

    names, before = {"quantize_": "hook", "gone": "hook"}, quant_api.quantize_
    monkeypatch.setattr(patches, "_IN_TORCHAO", {"quantization.quant_api": names})
    with pytest.warns(UserWarning, match=r"this version lacks \['gone'\]"):
        patches.hook_into_torchao(hook=print)
    assert quant_api.quantize_ is before
