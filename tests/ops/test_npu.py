"""What is particular to torch_npu: its failure, its vendor kernel, and its NZ format."""

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.compiling import compiled
from tests.inputs import (
    BF16,
    E4M3,
    FP32,
    full,
    gemm_inputs,
    randn,
    scale,
)
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

pytestmark = pytest.mark.npu
NZ = 29


def to_nz(tensor):
    import torch_npu

    packed = torch_npu.npu_format_cast(tensor, NZ)
    assert torch_npu.get_npu_format(packed) == NZ and packed.stride() == tensor.stride()
    return packed


def test_the_stock_int8_failure_and_our_fix():
    call = *gemm_inputs(16, 32, 64)[:2], scale(1), scale(1)
    fp8.disable("npu")
    with pytest.raises(RuntimeError, match=r"(?s)aclnnQuantMatmulV5.*161002.*INT8"):
        torch._scaled_mm(*call)
    fp8.enable("npu")
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))


def linear(a, weight, scale_a, scale_b):
    return torch._scaled_mm(a, weight[16:].t(), scale_a, scale_b, out_dtype=FP32)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_an_nz_operand_is_converted_even_if_traced_as_ordinary(mode):
    a, weight, scales = randn(24, 96, dtype=E4M3), randn(56, 96, dtype=E4M3), (scale(1), scale(40))
    expected = oracle.scaled_mm(a, weight[16:].t(), *scales, out_dtype=FP32)
    run = linear if mode == "eager" else compiled(linear)
    assert_matches(run(a, weight, *scales), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(run(a, to_nz(weight), *scales), expected)
        assert_matches(run(to_nz(a), weight, *scales), expected)


def test_the_format_check_does_not_let_inductor_reuse_a_weight():
    def two_layers(a, weight, s):
        for _ in range(3):  # every buffer has the size and dtype of the weight
            a = torch._scaled_mm(a, weight.t(), s, s)
        return a

    a, weight, s = randn(64, 64, dtype=E4M3), randn(64, 64, dtype=E4M3), scale(1)
    before = values(a), values(weight)
    assert_same_bits(compiled(two_layers)(a, weight, s), two_layers(a, weight, s))
    assert (values(a) == before[0]).all() and (values(weight) == before[1]).all()


def test_an_nz_out_is_refused():
    with pytest.raises(ValueError, match="out must be in the ND format"):
        torch._scaled_mm(*gemm_inputs(16, 32, 64), out=to_nz(full((16, 32), 0, E4M3)))


def test_mixed_operands_need_widening(monkeypatch):
    """The double misreads them as the chip does, so the tests of mixed pairs can fail."""
    import dataclasses

    from torch_fp8_ascend import backends

    call = *gemm_inputs(16, 32, 64, (E4M3, torch.float8_e5m2)), None, None, BF16
    trusting = dataclasses.replace(backends.target_for(call[0].device), mixed_dot=True)
    monkeypatch.setattr(backends, "target_for", lambda device: trusting)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
