"""Dynamic quantisation under torch.compile: its launches, and its bits."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import torch_fp8_ascend as fp8
from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import compiled, count_launches, kinds
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, FP16, FP32, full, randn, scale
from tests.recipes import SPELLINGS, linear, multiply
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

N, K = 48, 208
each_spelling = pytest.mark.parametrize("quantize", SPELLINGS, ids=lambda f: f.__name__)
each_recipe = pytest.mark.parametrize("rowwise", [True, False], ids=["rowwise", "tensorwise"])


def weights(k=K):
    return randn(N, k, dtype=E4M3), scale(1, N), randn(N, dtype=BF16)


def assert_is_the_linear(result, quantized, weight, weight_scale, bias=None):
    data, scales = quantized
    call = (
        data.reshape(-1, data.shape[-1]),
        weight.t(),
        scales,
        weight_scale,
        bias,
        None,
        result.dtype,
    )
    assert_matches(result.reshape(-1, N), oracle.scaled_mm(*call))


def test_launch_counts():
    producers = {
        "": (lambda x, gain: x, 1),
        " after RMSNorm": (recipes.rms_norm, 1),
        " after SiLU-and-multiply": (lambda x, gain: recipes.silu_and_multiply(x), 2),
    }
    activations = itertools.cycle([F.relu, F.silu, F.gelu])
    table = []
    for m, rowwise, name in [
        *itertools.product((1, 16, 200), (True, False), [""]),
        *itertools.product((16, 200), [True], list(producers)[1:]),
    ]:
        (before, width), activation = producers[name], next(activations)

        def layer(x, gain, *weights):
            return activation(linear(multiply(before(x, gain), rowwise), *weights))  # noqa: B023

        call = randn(1, m, width * K, dtype=BF16), randn(K, dtype=BF16), *weights()
        result, count = count_launches(layer, *call)
        # An activation's last bit may differ; one changed FP8 code would move a result by far more.
        torch.testing.assert_close(values(result), values(layer(*call)), rtol=2**-7, atol=1e-3)
        table.append(f"M={m} {'rowwise' if rowwise else 'tensorwise'}{name}: {count}\n")
    assert_expected_inline(
        "".join(table),
        """\
M=1 rowwise: 1
M=1 tensorwise: 1
M=16 rowwise: 1
M=16 tensorwise: 1
M=200 rowwise: 2
M=200 tensorwise: 3
M=16 rowwise after RMSNorm: 1
M=16 rowwise after SiLU-and-multiply: 1
M=200 rowwise after RMSNorm: 2
M=200 rowwise after SiLU-and-multiply: 2
""",
    )


@each_spelling
@each_recipe
def test_every_spelling_keeps_its_bits(quantize, rowwise):
    def layer(x, *weights):
        quantized = quantize(x, rowwise)
        return linear(quantized, *weights), *quantized

    x, (weight, *rest) = randn(2, 90, K, dtype=BF16) * scale(2, 90, 1).bfloat16() ** 4, weights()
    with fp8.record() as notes:
        (result, *quantized), count = count_launches(layer, x, weight, *rest)
    for got, right in zip(quantized, quantize(x, rowwise), strict=True):
        assert_same_bits(got, right)
    assert_is_the_linear(result, quantized, weight, *rest)
    assert count == (2 if rowwise else 3)
    assert any(note.reason.startswith("amax, scale and cast became") for note in notes)


@each_spelling
@each_recipe
def test_every_spelling_in_one_decode_kernel(quantize, rowwise):
    """Identity weights make the result the FP8 data times its scale, so every bit of both shows."""

    def layer(x, identity, one):
        return linear(quantize(x, rowwise), identity, one, out_dtype=FP32)

    x = randn(2, 3, K, dtype=BF16 if rowwise else FP16)
    result, count = count_launches(layer, x, torch.eye(K).to(E4M3).to(DEVICE), full((1,), 0.5))
    data, scales = quantize(x, rowwise)
    assert_same_bits(result, data.float() * scales * 0.5)
    assert count == 1


@pytest.mark.parametrize("m", [4, 40])
@each_recipe
def test_zeros_nan_and_rows_longer_than_a_block(m, rowwise):
    def layer(x, *weights):
        return linear(recipes.torchao_training(x, rowwise), *weights, out_dtype=FP32)

    x, rest = torch.randn(m, 17000), weights(17000)
    x[0], x[1, -1] = 0, 40
    run = compiled(layer)
    for _ in range(2):
        quantized = recipes.torchao_training(x.to(DEVICE), rowwise)
        assert_is_the_linear(run(x.to(DEVICE), *rest), quantized, *rest)
        x[2, -2] = float("nan")


@pytest.mark.parametrize(("m", "launches"), [(4, 1), (40, 2)])
@pytest.mark.parametrize("given", ["static scale", "saved amax"])
def test_a_scale_from_outside(m, launches, given):
    def layer(x, known, *weights):
        return linear(quantize(x, known), *weights)

    def quantize(x, known):
        if given == "static scale":
            return (x.float() / known).clamp(-448, 448).to(E4M3), known
        scales = torch.exp2(torch.log2((448.0 / known.double().clamp(min=1e-12)).float()).floor())
        return (x.float() * scales).clamp(-448, 448).to(E4M3), scales.reciprocal()

    x, rest = randn(m, K, dtype=BF16), weights()
    known = full((1,), 2**-8) if given == "static scale" else x.abs().amax(-1, keepdim=True)
    result, count = count_launches(layer, x, known, *rest)
    assert_is_the_linear(result, quantize(x, known), *rest)
    assert count <= launches + (given == "saved amax" and m > 16)


def test_both_operands_and_a_permuted_weight():
    def layer(x, w):
        (a, scale_a), columns = multiply(x, True), w.t()
        scale_b = columns.abs().amax(0, keepdim=True).float() / 448
        b = (columns / scale_b).to(E4M3)
        return F.scaled_mm(a, b, scale_a, F.ScalingType.RowWise, scale_b, F.ScalingType.RowWise), b

    call = randn(40, K, dtype=BF16), randn(N, K, dtype=BF16)
    results, count = count_launches(layer, *call)
    for got, right in zip(results, layer(*call), strict=True):
        assert_same_bits(got, right)
        assert got.stride() == right.stride()
    assert count == 3


def three_projections(x, gain, *weights):
    normal = recipes.rms_norm(x, gain)
    return [linear(multiply(normal, True), *weights) * factor for factor in (2, 4, 8)]


def residual_block(x, gain, weight, *rest):
    hidden = x + x.flip(0)[:1]
    out = linear(multiply(recipes.rms_norm(hidden, gain), True), weight, *rest)
    return hidden[:, :N] + out, hidden


def scale_feeds_an_input(x, gain, *weights):
    """The amax is needed to make a leaf of its own chain, so one kernel cannot give both."""
    amax = x.abs().amax(-1, keepdim=True).float()
    scales = amax.cumsum(0) / 448
    return linear(((x / scales).to(E4M3), amax), *weights)


def per_column_scale(x, gain, *weights):
    data = (x / (x.abs().amax(0, keepdim=True).float() / 256)).to(E4M3)
    return linear((data, gain[:1].float()), *weights)


def signed_maximum(x, gain, *weights):
    scales = x.amax(-1, keepdim=True).float()
    return linear(((x / scales).to(E4M3), scales), *weights)


def layer_norm_first(x, gain, *weights):
    return linear(multiply((F.layer_norm(x, [K]) > 0.01).float(), True), *weights)


def transposed_input(x, gain, *weights):
    return linear(multiply(x.t().contiguous().t(), True), *weights)


def returned_twice(x, gain, *weights):
    first, second = multiply(x, True), multiply(x, True)
    return linear(first, *weights), linear(second, *weights), first[0], second[0]


@pytest.mark.parametrize("m", [8, K], ids=["decode", "square"])
@pytest.mark.parametrize(
    "function",
    [
        three_projections,
        residual_block,
        scale_feeds_an_input,
        per_column_scale,
        signed_maximum,
        layer_norm_first,
        transposed_input,
        returned_twice,
    ],
    ids=lambda function: function.__name__,
)
def test_awkward_graphs_are_right_and_never_take_more_launches(monkeypatch, function, m):
    # Integers up to 7 scale onto FP8 values, so an ulp in a norm or a division changes no code.
    x = torch.randint(-7, 8, (m, K)).float().index_fill(1, torch.tensor([0]), 7).to(DEVICE)
    call = x, full((K,), 0.5), *weights()
    results, fused = count_launches(function, *call)
    for got, right in zip(tree_leaves(results), tree_leaves(function(*call)), strict=True):
        torch.testing.assert_close(values(got), values(right), rtol=2**-7, atol=2**-5)
    assert len({result.data_ptr() for result in tree_leaves(results)}) == len(tree_leaves(results))
    monkeypatch.setenv("TORCH_FP8_ASCEND_FUSION", "0")
    assert fused <= count_launches(function, *call)[1]


def test_many_intermediates_leave_one_kernel():
    call = [randn(40, K) for _ in range(4)], *weights()[:2]
    (result, *kept), count = count_launches(recipes.eight_blocks, *call)
    for got, right in zip(kept, recipes.eight_blocks(*call)[1:], strict=True):
        torch.testing.assert_close(values(got), values(right), rtol=1e-5, atol=1e-5)
    assert_is_the_linear(result, multiply(kept[-1], True), *call[1:])
    assert count == 2


@each_recipe
def test_a_dynamic_m_compiles_once_for_each_side(rowwise):
    counter, rest = CompileCounterWithBackend("inductor"), weights()
    layer = compiled(lambda x: linear(multiply(x, rowwise), *rest), backend=counter)
    for m in (3, 16, 17, 9, 150, 2, 40):
        x = randn(m, K, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        with launches() as names:
            result = layer(x)
        assert_is_the_linear(result, multiply(x, rowwise), *rest)
        assert kinds(names) == ["template"] * (1 if m <= 16 else 2 if rowwise else 3)
    assert counter.frame_count == 2


@pytest.mark.parametrize("m", [4, 40])
def test_inside_a_subgraph(m):
    def layer(x, flag, *weights):
        def branch(factor):
            return lambda x: linear(multiply(x * factor, True), *weights)

        return torch.cond(flag, branch(2), branch(-1), (x,))

    call = randn(m, K), full((1,), 1, torch.bool), *weights()
    with launches() as names:
        result = compiled(layer)(*call)
    assert_is_the_linear(result, multiply(call[0] * 2, True), *call[2:])
    assert kinds(names) == ["template"] * (1 if m <= 16 else 2)


def test_a_declared_range_for_m_is_respected():
    rest = weights()
    layer = compiled(lambda x: linear(multiply(x, True), *rest))
    for m in (4, 100):
        x = randn(m, K, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=512)
        assert_is_the_linear(layer(x), multiply(x, True), *rest)


def test_it_runs_beside_a_users_pass_and_can_be_switched_off(monkeypatch):
    seen, call = [], (randn(4, K, dtype=BF16), *weights())

    def layer(x, *weights):
        return linear(multiply(x, True), *weights)

    with torch._inductor.config.patch(post_grad_custom_pre_pass=seen.append), fp8.record() as notes:
        assert count_launches(layer, *call)[1] == len(seen) == 1
    assert [note.reason for note in notes if note.path == "fusion"] == [
        "amax, scale and cast joined the GEMM"
    ]
    assert count_launches(layer, *call)[1] == 1
    monkeypatch.setenv("TORCH_FP8_ASCEND_FUSION", "0")
    assert count_launches(layer, *call)[1] > 1


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("length", "dtype", "causal"),
    [(64, FP32, True), (384, BF16, True), (64, BF16, False), (384, FP32, False)],
)
def test_attention_scores(length, dtype, causal, fast):
    def scores(q, k, scale_q, scale_k, keep):
        logits = torch._scaled_mm(q, k.t(), scale_q, scale_k, None, None, dtype, fast) * 0.125
        return logits.masked_fill(~keep, float("-inf")).softmax(-1)

    q, k = (randn(length, 64, dtype=E4M3) for _ in range(2))
    scales, position = (scale(length, 1), scale(1, length)), torch.arange(length)
    keep = position[:, None] >= position if causal else position[None, :] < length - 9
    result = values(compiled(scores)(q, k, *scales, keep.to(DEVICE)))
    logits = oracle.scaled_mm(q, k.t(), *scales, None, None, dtype, fast)
    right = (
        torch.from_numpy(logits.value * 0.125).masked_fill(~keep, float("-inf")).softmax(-1).numpy()
    )
    # A logit that is off by d moves a probability by a factor of exp(2d) at most.
    step = torch.finfo(dtype).eps
    drift = 0.125 * (logits.error + step * abs(logits.value)).max(1, keepdims=True)
    assert (abs(result - right) <= right * (2.1 * drift + step + 1e-5)).all()


def test_a_clamp_within_the_range_is_kept():
    def quantize(x):
        data, scales = multiply(x, True)
        return (x.float() / scales).clamp(-500, 240).to(data.dtype), scales

    x, rest = randn(40, K), weights()
    result, count = count_launches(lambda x: linear(quantize(x), *rest), x)
    assert_is_the_linear(result, quantize(x), *rest)
    assert count == 2
