"""Other code reads or writes the tensors that a fused quantiser takes or gives."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_fp8_ascend as fp8
from tests import recipes
from tests.compiling import compiled, count_launches
from tests.devices import DEVICE
from tests.inputs import E4M3, FP32, randn, scale
from torch_fp8_ascend.patches import inductor_on
from torch_fp8_ascend.testing.formats import values

N, K = 32, 64
each_m = pytest.mark.parametrize("m", [4, 40])


@torch.library.custom_op("fusion_users::clear_rows", mutates_args=["x"])
def clear_rows(x: torch.Tensor, rows: torch.Tensor) -> None:
    x[rows] = 0


def linear(x, weights):
    return recipes.linear(fp8.quantize(x, "rowwise"), *weights, out_dtype=FP32)


def arguments(m):
    # Integers up to 7 scale onto FP8 values, so an ulp in a norm changes no code.
    x = torch.randint(-7, 8, (m, K)).float().index_fill(1, torch.tensor([0]), 7)
    return x.to(DEVICE), (randn(N, K, dtype=E4M3), scale(1, N))


def assert_close(results, expected):
    for got, right in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        torch.testing.assert_close(values(got), values(right), rtol=1e-4, atol=1e-4)


WRITES = {
    "index_put": lambda x, rows: x.index_put_((rows,), x.new_zeros(())),
    "through a view": lambda x, rows: x.view(-1).index_put_((rows,), x.new_zeros(())),
    "custom op": clear_rows,
}


@each_m
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_one_of_two_equal_tensors_leaves_the_other(write, m):
    def layer(x, weights, rows):
        first, second = (recipes.rms_norm(x, 2.0) for _ in range(2))
        products = linear(first, weights), linear(second, weights)
        WRITES[write](second, rows)
        return first + second, products

    call = *arguments(m), torch.tensor([1, 3], device=DEVICE)
    with fp8.record() as notes:
        results = compiled(layer)(*call)
    assert_close(results, layer(*call))
    assert sum("became our own kernel" in note.reason for note in notes) == 1


@each_m
@pytest.mark.parametrize(
    "reduce", [lambda x: x.softmax(-1), lambda x: x.abs().max()], ids=["softmax", "amax"]
)
def test_another_reduction_of_the_input(reduce, m):
    def layer(x, weights):
        return linear(x, weights), reduce(x)

    call = arguments(m)
    assert_close(compiled(layer)(*call), layer(*call))


@each_m
def test_a_reduction_of_the_product_is_no_epilogue(m):
    def layer(x, weights):
        product = linear(x, weights)
        return product.relu(), product.abs().amax(-1), product.sum()

    call = arguments(m)
    results, count = count_launches(layer, *call)
    assert_close(results, layer(*call))
    assert count > 1 + (m > 16)


def test_a_sum_over_the_dynamic_rows_of_a_decode():
    """The guard on M bounds the sum's length, which tempts Inductor to take it in one block."""

    def layer(x, weights):
        return linear(x, weights), x.sum(0)

    run = compiled(layer)
    for m in (4, 11, 3):
        call = arguments(m)
        torch._dynamo.mark_dynamic(call[0], 0)
        assert_close(run(*call), layer(*call))


@pytest.mark.parametrize("differentiated", [True, False])
def test_a_maximum_with_a_gradient_is_left_to_inductor(differentiated):
    """The backward pass looks for an equal value, which on a GPU it did not find, and gave NaN."""

    def layer(x, weights):
        hidden = x * x.sigmoid()
        amax = (hidden if differentiated else hidden.detach()).abs().amax(-1, keepdim=True)
        scales = amax.detach() / 256
        data = (hidden.detach() / scales).to(E4M3)
        return recipes.linear((data, scales), *weights, out_dtype=FP32), amax, x + 1

    def gradient(function):
        _, amax, other = function(x, weights)
        return torch.autograd.grad(amax.sum() + other.sum(), x)

    x, weights = randn(40, K).requires_grad_(), arguments(40)[1]
    with inductor_on(DEVICE), fp8.record() as notes:
        assert_close(gradient(compiled(layer)), gradient(layer))
    assert any("our own kernel" in note.reason for note in notes) != differentiated
