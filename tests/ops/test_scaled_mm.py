"""What the OpInfos do not reach: random calls, huge offsets, `out` layouts, and messages."""

import logging.handlers

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torch_fp8_ascend as fp8
from tests.devices import DEVICE, launches, refusal
from tests.inputs import (
    BF16,
    E4M3,
    FP32,
    LAYOUTS,
    OUTPUTS,
    PAIRS,
    as_v2,
    full,
    gemm_inputs,
    randn,
    scale,
)
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

sizes = st.one_of(st.integers(0, 40), st.sampled_from([64, 127, 128, 129, 256, 257, 513]))
layouts = st.sampled_from(list(LAYOUTS))


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    shape=st.tuples(sizes, sizes, sizes),
    dtypes=st.sampled_from(PAIRS),
    layouts=st.tuples(layouts, layouts),
    per_row=st.tuples(st.booleans(), st.booleans()),
    bias=st.booleans(),
    out_dtype=st.sampled_from(OUTPUTS),
    fast=st.booleans(),
)
def test_random_calls(shape, dtypes, layouts, per_row, bias, out_dtype, fast):
    torch.manual_seed(0)
    a, b, *scales = gemm_inputs(*shape, dtypes, layouts)
    scales = [s if keep else scale() for s, keep in zip(scales, per_row, strict=True)]
    call = a, b, *scales, randn(shape[1]) if bias else None, scale(), out_dtype, fast
    with launches() as kernels:
        assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert len(kernels) == all(shape)


def test_the_reference_notices_one_wrong_element():
    call = *gemm_inputs(16, 32, 64), None, None, BF16
    result = torch._scaled_mm(*call).cpu()
    result[divmod(int(result.argmax()), 32)] *= 1.05
    with pytest.raises(AssertionError, match="1 of 512 elements are wrong"):
        assert_matches(result, oracle.scaled_mm(*call))


@pytest.mark.parametrize("which", ["a", "a_transposed", "b", "out"])
def test_offsets_past_2_to_the_31(which):
    """Only the pages that are touched take memory."""
    spread = torch.empty(2**31 + 2**29, dtype=torch.uint8, device=DEVICE)
    spread = spread.as_strided((32, 32), (2**26 + 2**23, 1))
    spread.copy_(randn(32, 32, dtype=E4M3).view(torch.uint8))
    big = spread.view(E4M3)
    a, b, *scales = gemm_inputs(32, 32, 32)
    a, b = {"a": big, "a_transposed": big.t()}.get(which, a), big.t() if which == "b" else b
    result = torch._scaled_mm(a, b, *scales, **{"out": big} if which == "out" else {})
    assert_matches(result, oracle.scaled_mm(a, b, *scales))


def test_out_gives_the_dtype():
    tensors = gemm_inputs(16, 32, 64)
    for op, call in ((torch._scaled_mm, tensors), (torch._scaled_mm_v2, as_v2(*tensors))):
        result = op(*call, out=full((16, 32), "nan"))
        assert_matches(result, oracle.scaled_mm(*tensors, out_dtype=FP32))


@pytest.mark.parametrize(
    "window", [lambda x: x[3:19, 5:37], lambda x: x[:32, :16].t(), lambda x: x[:32:2, ::2]]
)
def test_out_may_be_any_view_and_nothing_else_is_written(window):
    tensors, whole = gemm_inputs(16, 32, 64), full((40, 64), 1e6)
    torch._scaled_mm(*tensors, out=window(whole))
    assert_matches(window(whole), oracle.scaled_mm(*tensors, out_dtype=FP32))
    assert (values(whole) != 1e6).sum() == 16 * 32


def test_out_may_be_an_operand():
    a, b, *scales = gemm_inputs(144, 528, 528)
    expected = oracle.scaled_mm(a, b, *scales)
    assert_matches(torch._scaled_mm(a, b, *scales, out=a), expected)


def test_an_empty_sum_ignores_its_scales():
    a, b, *_ = gemm_inputs(4, 16, 0)
    bias = randn(16)
    result = torch._scaled_mm(a, b, full((4, 1), "inf"), full((), "nan"), bias, out_dtype=FP32)
    assert (values(result) == values(bias)).all()


def test_record_names_the_path():
    with fp8.record() as calls:
        torch._scaled_mm(*gemm_inputs(16, 32, 64))
    torch._scaled_mm(*gemm_inputs(16, 32, 64))
    assert [(c.op, c.recipe, c.path) for c in calls] == [
        ("aten._scaled_mm.default", "rowwise", "triton")
    ]


def test_messages():
    a, b, scale_a, scale_b = gemm_inputs(16, 48, 32)
    scales = scale_a, scale_b
    assert_expected_inline(
        refusal(torch._scaled_mm, a[None], b, *scales),
        """mat_a must be a matrix, but got shape (1, 16, 32)""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b[:16], *scales),
        """mat_a and mat_b shapes cannot be multiplied: dimension 1 of (16, 32) must equal dimension 0 of (16, 48)""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a.view(torch.float8_e5m2fnuz), b, *scales),
        """mat_a must be torch.float8_e4m3fn, torch.float8_e5m2 or torch.float4_e2m1fn_x2 on both sides, but got torch.float8_e5m2fnuz""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b, scale_a, scale_b.t()),
        """\
scale_b fits no recipe: got torch.float32 (16, 1) by torch.float32 (48, 1). M = 16, N = 48, K = 32 would take
  tensorwise/rowwise, in torch.float32: scale_a one element, (16, 1) or (16,); scale_b one element, (1, 48) or (48,)
  1x128 by 128x128, in torch.float32: scale_a (16, 1); scale_b (1, 1) or (4, 1)
  128x128 by 1x128, in torch.float32: scale_a (1, 1) or (1, 4); scale_b (1, 48)
  1x128 by 1x128, in torch.float32: scale_a (16, 1); scale_b (1, 48)
  128x128 by 128x128, in torch.float32: scale_a (1, 1) or (1, 4); scale_b (1, 1) or (4, 1)
  1x32 by 1x32, in torch.float8_e8m0fnu: scale_a (16, 1, 2) or (512,) swizzled and contiguous; scale_b (1, 48, 2) or (512,) swizzled and contiguous""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b, scale_a.half(), scale_b),
        """\
scale_a fits no recipe: got torch.float16 (16, 1) by torch.float32 (1, 48). M = 16, N = 48, K = 32 would take
  tensorwise/rowwise, in torch.float32: scale_a one element, (16, 1) or (16,); scale_b one element, (1, 48) or (48,)
  1x128 by 128x128, in torch.float32: scale_a (16, 1); scale_b (1, 1) or (4, 1)
  128x128 by 1x128, in torch.float32: scale_a (1, 1) or (1, 4); scale_b (1, 48)
  1x128 by 1x128, in torch.float32: scale_a (16, 1); scale_b (1, 48)
  128x128 by 128x128, in torch.float32: scale_a (1, 1) or (1, 4); scale_b (1, 1) or (4, 1)
  1x32 by 1x32, in torch.float8_e8m0fnu: scale_a (16, 1, 2) or (512,) swizzled and contiguous; scale_b (1, 48, 2) or (512,) swizzled and contiguous""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b, *scales, randn(16)),
        """bias must have N = 48 elements, but got shape (16,)""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b, *scales, out_dtype=torch.int8),
        """out_dtype must be torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn or torch.float8_e5m2, but got torch.int8""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b, *scales, out_dtype=BF16, out=randn(16, 48)),
        """out must be torch.bfloat16, as out_dtype says, but got torch.float32""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a, b, *scales, out=randn(48).expand(16, 48)),
        """out must not overlap itself, but has strides (0, 1)""",
    )
    assert_expected_inline(
        refusal(torch._scaled_mm, a[:1].expand(2**31, 32), b, scale(), scale()),
        """a matrix may be at most 2146435072 long or wide, but got (2147483648, 48, 32)""",
    )


def test_the_logger_says_the_same(request):
    logger, handler = logging.getLogger("torch_fp8_ascend"), logging.handlers.BufferingHandler(9)
    request.addfinalizer(lambda: (logger.removeHandler(handler), logger.setLevel(logging.NOTSET)))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    for _ in range(2):
        torch._scaled_mm(*gemm_inputs(16, 32, 64))
    said = [entry.getMessage() for entry in handler.buffer]
    assert len(said) == 2 and all("rowwise: triton, cheapest tile" in line for line in said)
