"""Activations quantised in 1x128 blocks under torch.compile: their launches, and their bits."""

import pytest
import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import compiled, count_launches
from tests.inputs import BF16, E4M3, FP32, randn, scale
from tests.recipes import BLOCK_SPELLINGS, block_linear, in_blocks
from torch_fp8_ascend.testing.formats import values

N, K = 144, 384


def weights(n=N, k=K):
    return randn(n, k, dtype=E4M3), scale(-(-n // 128), -(-k // 128)), randn(n, dtype=BF16)


def activations(m, k=K):
    """Blocks differ in size, so a scale that is applied to the wrong one shows."""
    return (randn(m, k) * scale(m, 1) * torch.logspace(-1, 1, k).to(scale().device)).bfloat16()


def assert_as_eager(layer, *call, launches):
    result, count = count_launches(layer, *call)
    # One changed FP8 code would move a result by far more than the order of a sum does.
    torch.testing.assert_close(values(result), values(layer(*call)), rtol=1e-5, atol=2e-4)
    assert count == launches


@pytest.mark.parametrize("quantize", BLOCK_SPELLINGS, ids=lambda f: f.__name__)
@pytest.mark.parametrize(("m", "launches"), [(5, 1), (40, 2)])
def test_every_spelling(quantize, m, launches):
    def layer(x, *weights):
        return F.relu(block_linear(quantize(x), *weights, FP32))

    assert_as_eager(layer, activations(m)[None], *weights(), launches=launches)


@pytest.mark.parametrize(("m", "k"), [(1, 200), (16, 128), (40, 100), (20, 9000)])
def test_partial_blocks_and_long_rows(m, k):
    def layer(x, *weights):
        return block_linear(fp8.quantize(x, "1x128"), *weights, FP32)

    assert_as_eager(layer, activations(m, k), *weights(k=k), launches=1 + (m > 16))


@pytest.mark.parametrize(("m", "launches"), [(4, 1), (40, 2)])
@pytest.mark.parametrize("before", ["RMSNorm", "SiLU"])
def test_a_producer_joins_in(before, m, launches):
    def layer(x, gain, *weights):
        x = recipes.rms_norm(x, gain) if before == "RMSNorm" else recipes.silu_and_multiply(x)
        return block_linear(in_blocks(x), *weights, FP32)

    x = activations(m, K if before == "RMSNorm" else 2 * K)
    assert_as_eager(layer, x, randn(K, dtype=BF16), *weights(), launches=launches)


@pytest.mark.parametrize("m", [4, 40])
def test_data_and_scales_that_other_code_reads_keep_their_bits(m):
    def layer(x, *weights):
        quantized = recipes.as_vllm_groups(x)
        return block_linear(quantized, *weights), *quantized

    call = activations(m), *weights()
    results, count = count_launches(layer, *call)
    for got, right in zip(results[1:], layer(*call)[1:], strict=True):
        assert_same_bits(got, right)
    assert count == 2


def test_two_decode_layers_take_two_launches():
    def mlp(x, up, down):
        return block_linear(in_blocks(block_linear(in_blocks(x), *up).relu()), *down, FP32)

    assert_as_eager(mlp, activations(2), weights(n=256), weights(k=256), launches=2)


def test_a_dynamic_m():
    def layer(x):
        return block_linear(in_blocks(x), *rest, FP32)

    rest, run = weights(), compiled(layer)
    for m in (3, 40, 17):
        x = activations(m)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(values(run(x)), values(layer(x)), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("m", [4, 40])
def test_blocks_of_another_size_are_left_alone(m):
    def layer(x, *weights):
        """Each scale covers every third element, which no reshape to 128 lanes describes."""
        strided = x.view(m, 128, 3).float()
        scales = strided.abs().amax(1, keepdim=True) / 256
        data = (strided / torch.exp2(scales.log2().ceil())).to(E4M3)
        return block_linear((data.view(m, K), scales.view(m, 3)), *weights, FP32)

    call = activations(m), *weights()
    torch.testing.assert_close(
        values(compiled(layer)(*call)), values(layer(*call)), rtol=1e-5, atol=2e-4
    )
