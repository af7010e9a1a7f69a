"""Pointwise work after a GEMM joins its kernel, as far as the chip allows."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests import epilogues
from tests.comparing import assert_same_bits
from tests.compiling import run_compiled
from tests.devices import DEVICE
from tests.inputs import BF16, E4M3, FP32, full, gemm_inputs, scale
from torch_fp8_ascend.testing.formats import values

# With this many tiles, the 950 takes the largest that allows an epilogue.
M, N, K = 768, 720, 32
ALL = epilogues.FUSED | epilogues.UNFUSED_ON_ASCEND


@pytest.mark.parametrize("name", [name for name in ALL if DEVICE == "npu" or "endless" not in name])
def test_epilogue(name):
    def layer(tensors, x):
        return ALL[name](torch._scaled_mm(*tensors, out_dtype=FP32), x)

    tensors, x = gemm_inputs(M, N, K), epilogues.operands(M, N)
    results, ran = run_compiled(layer, tensors, x)
    for result, eager in zip(tree_leaves(results), tree_leaves(layer(tensors, x)), strict=True):
        # The GEMM's bits are the same; the epilogue is a few dozen fp32 roundings on terms near 10.
        torch.testing.assert_close(values(result), values(eager), rtol=1e-5, atol=1e-5)
    if name in epilogues.FUSED:
        assert ran == ["template"]
    elif DEVICE == "npu":
        assert ran == ["template", "poi"]
    else:
        assert ran[0] == "template"


@pytest.mark.parametrize("out_dtype", [BF16, E4M3])
def test_an_epilogue_sees_the_rounded_and_saturated_result(out_dtype):
    def layer(*tensors):
        return torch._scaled_mm(*tensors, out_dtype=out_dtype).float() * 2

    tensors = *gemm_inputs(24, 48, 80), None, full((1,), 200)
    result, ran = run_compiled(layer, *tensors)
    assert_same_bits(result, layer(*tensors))
    assert ran == ["template"]


@pytest.mark.parametrize(("m", "n"), [(1, 48), (24, 1), (32, 32)])
def test_row_and_column_vectors(m, n):
    def layer(tensors, column, row):
        return torch._scaled_mm(*tensors, out_dtype=FP32) * column * row

    arguments = gemm_inputs(m, n, 64), scale(m, 1), scale(n)
    result, ran = run_compiled(layer, *arguments)
    assert_same_bits(result, layer(*arguments))
    assert ran == ["template"]


def test_a_vector_loaded_under_a_mask_of_its_own():
    def layer(tensors, short):
        return torch._scaled_mm(*tensors, out_dtype=FP32) * F.pad(short, (3, 5), value=2.0)

    arguments = gemm_inputs(24, 48, 64), scale(40)
    result, ran = run_compiled(layer, *arguments)
    assert_same_bits(result, layer(*arguments))
    assert ran == ["template"]
