"""Gated and quantising GEMMs under torch.compile: their launches, and their numbers."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests import mlps, recipes
from tests.comparing import assert_same_bits
from tests.compiling import compiled, count_launches
from tests.devices import DEVICE, set_target
from tests.inputs import BF16, E4M3, E5M2, FP32, randn, scale
from tests.mlps import Mlp
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.formats import WrongResult, values
from torch_fp8_ascend.testing.gemms import Gemms
from torch_fp8_ascend.testing.mlps import Mlps

pytestmark = pytest.mark.no_cuda
on_an_npu = pytest.mark.npu  # what the pass matches is the same in the interpreter
PAIRS, COLUMNS = ("pairs", "pairs"), (Style(), Style("columns"))
GEMMS = {
    "rowwise": Gemms(19, 2 * 136, 80, bias=BF16),
    "tensorwise": Gemms(19, 2 * 136, 80, ("tensorwise",) * 2, styles=COLUMNS, out=FP32),
    "128x128": Gemms(67, 2 * 256, 200, ("1x128", "128x128")),
    "1x128": Gemms(3, 2 * 130, 256, ("1x128", "1x128"), form="quantized"),
    "MX": Gemms(19, 2 * 72, 128, ("1x32", "1x32"), PAIRS, styles=COLUMNS),
    "MX, one row": Gemms(1, 2 * 72, 128, ("1x32", "1x32"), PAIRS, "quantized", styles=COLUMNS),
}


def tokens(m, hidden=256):
    return randn(1, m, hidden, dtype=BF16)


def same_as_eager(layer, *call, **options):
    """Gives the number of launches. One changed FP8 code would move a result by far more."""
    with torch.no_grad():
        result, count = count_launches(layer, *call, **options)
        torch.testing.assert_close(values(result), values(layer(*call)), rtol=2**-7, atol=1e-4)
    return count


@pytest.mark.parametrize(
    ("name", "gated", "recipe", "narrow"),
    [
        ("rowwise", True, None, E4M3),
        ("rowwise", False, "1x32", E5M2),
        ("tensorwise", True, "1x128", E5M2),
        ("128x128", True, "1x128", E4M3),
        ("128x128", False, "1x128", E4M3),
        ("1x128", True, "1x32", E4M3),
        ("MX", True, "1x32", E4M3),
        ("MX, one row", True, "1x32", E4M3),
    ],
)
def test_one_kernel_against_float64(name, gated, recipe, narrow):
    probe = Mlps(GEMMS[name], gated, recipe, narrow)
    case = probe.draw(random.Random(0)).on(DEVICE)
    results, count = count_launches(case.op, *case.args)
    probe.check(case, results if recipe else [results])
    assert count == 1


def test_the_bound_tells_gate_from_up():
    probe = Mlps(GEMMS["128x128"], True, "1x128")
    case = probe.gemm.draw(random.Random(0), "coarse").on(DEVICE)
    with pytest.raises(WrongResult):
        probe.check(case, probe.finish(case()[0].roll(256, 1)))


@pytest.mark.parametrize("recipe", ["1x128", "1x32"])
def test_the_epilogue_gives_eagers_bits_at_every_exponent(recipe):
    """An identity product hands the epilogue the rows' scales, NaN and infinity among them."""
    sizes = torch.arange(-140, 128, 0.5).exp2().repeat_interleave(2)[:, None]
    sizes[1::2] *= 1 - 2**-23
    sizes[:3, 0] = torch.tensor([0, torch.nan, torch.inf])
    ones = torch.ones(len(sizes), 16).to(E4M3).to(DEVICE)
    columns = torch.linspace(-1, 1, 130)[None].to(DEVICE) / 16

    def layer(a, b, *scales):
        return fp8.quantize(torch._scaled_mm(a, b, *scales, out_dtype=FP32), recipe)

    call = ones, ones[:130].t(), sizes.to(DEVICE), columns
    results, count = count_launches(layer, *call)
    for got, right in zip(results, layer(*call), strict=True):
        torch.testing.assert_close(values(got), values(right), rtol=0, atol=0, equal_nan=True)
    assert count == 1


@pytest.mark.parametrize(
    ("recipe", "m", "merged", "launches"),
    [
        ("128x128", 1, False, 2),
        ("128x128", 16, True, 2),
        ("128x128", 40, False, 3),
        ("1x32", 5, False, 2),
        ("1x32", 40, True, 3),
        ("rowwise", 40, False, 4),
    ],
)
@on_an_npu
def test_norm_gated_mlp_and_residual(recipe, m, merged, launches):
    assert same_as_eager(Mlp(merged).converted(recipe), tokens(m)) == launches


@pytest.mark.parametrize(
    "join",
    [
        lambda gate, up: F.gelu(gate) * up,
        lambda gate, up: (gate.float().relu().square() * (up.float() + 1)).bfloat16(),
        lambda gate, up: up.clamp(-1, 1) - gate.tanh(),
    ],
    ids=["GELU", "squared ReLU in fp32", "up first"],
)
@pytest.mark.parametrize("merged", [False, True])
@on_an_npu
def test_any_pointwise_form(join, merged):
    assert same_as_eager(Mlp(merged, join).converted("128x128"), tokens(40)) == 3


@pytest.mark.parametrize("quantize", recipes.BLOCK_SPELLINGS, ids=lambda f: f.__name__)
@on_an_npu
def test_every_spelling_of_the_cast(quantize):
    def layer(x, smooth, first, second):
        hidden = recipes.block_linear(quantize(x), *first, BF16)
        return recipes.block_linear(quantize(hidden.relu() * smooth), *second, FP32)

    weights = [(randn(256, 256, dtype=E4M3), scale(2, 2), randn(256, dtype=BF16)) for _ in "12"]
    assert same_as_eager(layer, tokens(40), randn(256, dtype=BF16), *weights) == 3


@on_an_npu
def test_static_scales_fuse_the_next_cast_too():
    model = Mlp(merged=True).converted("tensorwise", activations="static")
    with fp8.record() as notes:
        same_as_eager(model, tokens(5))
    assert any("gate and up" in note.reason for note in notes)


@on_an_npu
def test_torchaos_inference():
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    fp8.integrate("torchao")
    model = Mlp().bfloat16().to(DEVICE)
    quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    with fp8.record() as notes:
        assert same_as_eager(model, tokens(40)) == 4
    assert any("gate and up" in note.reason for note in notes)


@on_an_npu
def test_one_graph_serves_any_number_of_tokens():
    model = Mlp().converted("128x128")
    layer = compiled(model, dynamic=True)
    with torch.no_grad(), fp8.record() as notes:
        for m in 20, 131:
            assert_same_bits(layer(x := tokens(m)), model(x))
    assert sum("gate and up" in note.reason for note in notes) == 1


@pytest.mark.parametrize("name", mlps.NOT_ONE_GEMM)
@on_an_npu
def test_what_only_looks_like_a_gated_gemm(name):
    function, weights = mlps.NOT_ONE_GEMM[name], Mlp(merged=True).converted("rowwise")
    call = tokens(20)[0], weights.gate, weights.up, Mlp().converted("rowwise").up
    with torch.no_grad(), fp8.record() as notes:
        got, right = compiled(function)(*call), function(*call)
    torch.testing.assert_close(got, right, rtol=2**-6, atol=2**-8)
    assert not any("gate and up" in note.reason for note in notes)


def test_two_weights_that_lie_differently():
    def layer(a, scale_a, gate, up, scale_gate, scale_up):
        gate = torch._scaled_mm(a, gate.t(), scale_a, scale_gate, out_dtype=FP32)
        return gate.relu() * torch._scaled_mm(a, up.t(), scale_a, scale_up, out_dtype=FP32)

    weights = randn(130, 256, dtype=E4M3), randn(130, 320, dtype=E4M3)[:, 64:]
    call = randn(20, 256, dtype=E4M3), scale(20, 2), *weights, scale(2, 2), scale(2, 5)[:, :2]
    with fp8.record() as notes:
        same_as_eager(layer, *call)
    assert any("gate and up" in note.reason for note in notes)


@on_an_npu
def test_training_keeps_gate_and_up_for_the_backward_pass():
    model, found = Mlp().converted("128x128"), []
    for layer in model, compiled(model):
        torch.manual_seed(1)
        layer(x := tokens(20).requires_grad_()).float().sum().backward()
        found.append(x.grad)
    torch.testing.assert_close(*found, rtol=0.05, atol=0.05)


@pytest.mark.double
@pytest.mark.parametrize(
    ("sizes", "recipe", "joined"),
    [
        ((1, 14336, 4096), "128x128", (True, True)),
        ((16, 14336, 4096), "128x128", (True, False)),  # each tile would quantise 16 rows again
        ((4096, 4096, 4096), "128x128", (True, False)),
        ((4096, 4096, 4096), "1x32", (False, False)),  # its parts unpack their operands first
    ],
)
def test_on_a_950_a_layer_is_fused_only_where_that_costs_less(monkeypatch, sizes, recipe, joined):
    set_target(monkeypatch, cores=36, scaled_dot=False)
    monkeypatch.setattr("npu_double.kernels.exact_run", lambda *_, **__: None)
    m, n, k = sizes
    gate, up = (fp8.quantize(torch.empty(n, k, device=DEVICE), recipe) for _ in "12")
    layer = compiled(lambda x: F.silu(fp8.linear(x, *gate)) * fp8.linear(x, *up))
    with fp8.record() as notes:
        layer(torch.empty(m, k, dtype=BF16, device=DEVICE))
    said = " ".join(note.reason for note in notes)
    assert ("gate and up" in said, "cast joined the GEMM" in said) == joined


@pytest.mark.parametrize("m", [1, 5, 40])
def test_mx_joins_the_work_before_it_with_eagers_bits(m):
    def layer(x, weight, weight_scale):
        data, scales = fp8.quantize(recipes.silu_and_multiply(x), "1x32")
        out = torch._scaled_mm(
            data, weight.t(), scales, weight_scale.transpose(0, 1), None, None, FP32
        )
        return (out, data, scales) if m > 1 else (out,)

    call = randn(m, 2 * 200, dtype=BF16), *fp8.quantize(randn(48, 200), "1x32")
    results, count = count_launches(layer, *call)
    for got, right in zip(results, layer(*call), strict=True):
        assert_same_bits(got, right)
    assert count == 1 + (m > 1)


def test_a_cast_in_squares_joins_the_work_before_it():
    def layer(x, weight, smooth):
        data, scales = fp8.quantize((weight * smooth).bfloat16(), "128x128")
        return fp8.linear(x, data, scales, recipe="128x128"), data, scales

    call = tokens(5, 300), randn(200, 300) * scale(200, 1), randn(300)
    results, count = count_launches(layer, *call)
    for got, right in zip(results, layer(*call), strict=True):
        assert_same_bits(got, right)
    assert count == 2


@pytest.mark.parametrize(
    "gemm",
    [
        Gemms(70, 48, 80, bias=BF16),
        Gemms(70, 136, 200, ("1x128", "128x128"), styles=COLUMNS),
        Gemms(70, 48, 128, ("1x32", "1x32"), PAIRS, styles=COLUMNS),
        Gemms(70, 48, 80, ("tensorwise", "tensorwise"), v2=True),
    ],
    ids=lambda gemm: gemm.recipes[1],
)
def test_a_grouped_gemm_takes_an_epilogue(gemm):
    gemm = dataclasses.replace(gemm, form="m", groups=4, ends=(20, 20, 21, 67), out=FP32)
    case = gemm.draw(random.Random(0)).on(DEVICE)
    result, count = count_launches(lambda *args: case.op(*args).neg(), *case.args)
    case.check([-result])
    assert count == 1


@pytest.mark.parametrize("recipe", ["rowwise", "1x128", "1x32"])
@on_an_npu
def test_the_cast_before_a_grouped_gemm_joins_the_work_before_it(recipe):
    def layer(x, stack, of_stack, offs):
        data, scales = fp8.quantize(recipes.silu_and_multiply(x), recipe)
        scales = scales[:, 0] if recipe == "rowwise" else scales
        return (
            torch._scaled_grouped_mm(data, stack.mT, scales, of_stack, offs, None, None, FP32) + 1
        )

    stack, scales = fp8.quantize(randn(3, 48, 256), recipe)
    scales = scales[..., 0] if recipe == "rowwise" else scales.transpose(1, 2)
    offs = torch.tensor([5, 5, 38], dtype=torch.int32).to(DEVICE)
    assert same_as_eager(layer, randn(40, 512, dtype=BF16), stack, scales, offs) == 2


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_grouped_gemms_scales_and_bias_may_be_shared_or_each_groups_own(groups, dynamic):
    a, stack = randn(20, 256, dtype=E4M3), randn(groups, 48, 256, dtype=E4M3).mT
    offs = torch.tensor([4, 9, 18][-groups:], dtype=torch.int32).to(DEVICE)
    mx = fp8.quantize(randn(groups, 48, 256) * scale(groups, 48, 1), "1x32")[1]
    forms = [
        (scale(1), scale(1), randn(48)),
        (scale(1), scale(groups, 1, 48), randn(groups, 48)),
        (scale(20), scale(groups, 48), None),
        (fp8.quantize(randn(20, 256), "1x32")[1], mx.transpose(1, 2).squeeze(0), None),
    ]

    def layer(a, stack, offs, forms):
        mm = torch._scaled_grouped_mm
        return [mm(a, stack, *scales, offs, bias, None, FP32) for *scales, bias in forms]

    with fp8.record() as notes:
        results = compiled(layer, dynamic=dynamic)(a, stack, offs, forms)
    assert [note.path for note in notes] == ["template"] * 4
    for got, right in zip(results, layer(a, stack, offs, forms), strict=True):
        assert_same_bits(got, right)


@pytest.mark.double
def test_a_matrix_is_quantised_along_both_axes_in_one_launch():
    def layer(x, along, down, one):
        pairs = [recipes.multiply(y, True) for y in (x, x.t())]
        pairs = [(data.contiguous(), scales) for data, scales in pairs]
        products = (recipes.linear(*each, one) for each in zip(pairs, (along, down), strict=True))
        return *pairs[0], *pairs[1], *products

    call = (
        randn(70, 200, dtype=BF16) * scale(70, 1).bfloat16(),
        randn(24, 200, dtype=E4M3),
        randn(24, 70, dtype=E4M3),
        scale(1),
    )
    results, count = count_launches(layer, *call)
    for got, right in zip(results, layer(*call), strict=True):
        assert_same_bits(got, right)
    assert count == 3
