"""OpInfos for the ops that we serve: samples, bad inputs, and references."""

import itertools
import re

import torch
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

from tests import reference
from tests.inputs import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    LAYOUTS,
    OUTPUTS,
    ROWWISE,
    TENSORWISE,
    as_v2,
    full,
    gemm_inputs,
    randn,
    scale,
)

SIZES = (
    (1, 1, 1),
    (1, 96, 64),
    (16, 1, 32),
    (17, 33, 1),
    (130, 270, 530),  # ragged, with several tiles and steps
    (256, 256, 1024),
    (0, 16, 32),
    (16, 0, 32),
    (16, 32, 0),
)


def shared_calls(dtype):
    """(a, b, scale_a, scale_b, bias, out_dtype), with A of the given dtype."""
    m, n, k = 24, 48, 80
    for sizes in SIZES:
        yield *gemm_inputs(*sizes, (dtype, E4M3)), randn(sizes[1], dtype=BF16), BF16
    yield *gemm_inputs(16, 32, 0, (dtype, E4M3)), None, None
    for other, out_dtype in itertools.product((E4M3, E5M2), (None, *OUTPUTS)):
        yield *gemm_inputs(m, n, k, (dtype, other)), None, out_dtype
    for layouts in [*zip(LAYOUTS, LAYOUTS, strict=True), *itertools.pairwise(LAYOUTS)]:
        yield *gemm_inputs(m, n, k, (dtype, E4M3), layouts), None, FP32
    a, b, *rowwise = gemm_inputs(m, n, k, (dtype, E4M3))
    for scales in (
        (scale(), scale()),
        (scale(1), scale(1, 1)),
        (scale(m), scale(n)),
        (scale(), scale(1, n)),
        (scale(m, 1), scale(1)),
        (scale(m, 4)[:, 2:3], scale(n, 2)[:, :1].t()),
        (scale().expand(m, 1), scale(5)[3:4]),
    ):
        yield a, b, *scales, None, FP32
    for bias_dtype, out_dtype in itertools.product((FP32, FP16, BF16), (FP32, FP16, E4M3)):
        yield a, b, *rowwise, randn(n, dtype=bias_dtype), out_dtype
    for bias in (randn(1, n), randn(2 * n)[1::2], randn(n // 2, 2).t()):
        yield a, b, *rowwise, bias, FP32


def sample_v1(op, device, dtype, requires_grad, **kwargs):
    for *tensors, bias, out_dtype in shared_calls(dtype):
        yield SampleInput(*tensors, bias=bias, out_dtype=out_dtype)
    for k, out_dtype in itertools.product((64, 0), (E4M3, E5M2, BF16)):
        tensors = gemm_inputs(24, 48, k, (dtype, E4M3))
        yield SampleInput(*tensors, randn(48), scale() * 400, out_dtype)
    yield SampleInput(*gemm_inputs(144, 272, 512, (dtype, E4M3)), None, None, FP32, True)


def sample_v2(op, device, dtype, requires_grad, **kwargs):
    for call in shared_calls(dtype):
        yield SampleInput(*as_v2(*call))
    for size in ((32, 32, 32), (24, 48, 80)):
        a, b, scale_a, scale_b = gemm_inputs(*size, (dtype, E4M3))
        yield SampleInput(*as_v2(a, b.t(), scale_a, scale_b, None, FP32, (1, 1)))
        yield SampleInput(*as_v2(a.t(), b, scale_a, scale_b, None, FP32, (0, 0)))
        yield SampleInput(*as_v2(a.t(), b.t(), scale_a.t(), scale_b.t(), None, FP32, (-2, -1)))
    yield SampleInput(*as_v2(a, b, scale_a, scale_b, None, FP32, (1, 0), True))
    # torch_npu's users label per-row scales TensorWise, and one scale RowWise.
    yield SampleInput(a, b, [scale(24)], [TENSORWISE], [0], [scale(1)], [ROWWISE], [0], None, FP32)


def bad_calls():
    """Changes to a good call, each with the start of the message that it earns."""
    a, b, scale_a, scale_b = gemm_inputs(16, 48, 32)
    good = dict(a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=None, out_dtype=BF16)
    changes = [
        (dict(a=a[None]), "mat_a must be a matrix"),
        (dict(b=b[0]), "mat_b must be a matrix"),
        (dict(b=b[:16]), "mat_a and mat_b shapes cannot be multiplied"),
        (dict(a=randn(16, 32, dtype=BF16)), "mat_a must be torch.float8_e4m3fn or"),
        (dict(b=b.view(torch.float8_e4m3fnuz)), "mat_b must be torch.float8_e4m3fn or"),
        (dict(scale_a=scale(15, 1)), "scale_a must have one element"),
        (dict(scale_a=scale(1, 16)), "scale_a must have one element"),
        (dict(scale_b=scale(48, 1)), "scale_b must have one element"),
        (dict(scale_b=scale(1, 1, 1)), "scale_b must have one element"),
        (dict(scale_a=scale_a.half()), "scale_a must be torch.float32"),
        (dict(bias=randn(47)), "bias must have N = 48 elements"),
        (dict(bias=full((48,), 1, torch.int32)), "bias must be torch.float32, "),
        (dict(out_dtype=torch.int8), "out_dtype must be torch.float32, "),
        (dict(out_dtype=torch.float64), "out_dtype must be torch.float32, "),
    ]
    if a.device.type != "cpu":
        changes.append((dict(scale_b=scale_b.cpu()), "scale_b must be on "))
        changes.append((dict(bias=torch.ones(48)), "bias must be on "))
    for change, message in changes:
        yield (good | change).values(), message


def error(message, *args):
    return ErrorInput(SampleInput(*args), error_type=ValueError, error_regex=re.escape(message))


def errors_v1(op, device, **kwargs):
    for (*tensors, out_dtype), message in bad_calls():
        yield error(message, *tensors, None, out_dtype)
    tensors = gemm_inputs(16, 48, 32)
    yield error("scale_result must have one element", *tensors, None, scale(2))
    yield error("scale_result must be torch.float32", *tensors, None, scale().half())


def errors_v2(op, device, **kwargs):
    for call, message in bad_calls():
        yield error(message, *as_v2(*call))
    a, b, scale_a, scale_b = gemm_inputs(16, 48, 32)
    for dims, message in (
        ((1,), "contraction_dim must name one dimension of each"),
        ((2, 0), "contraction_dim must name one dimension of each"),
        ((1, 1), "mat_a and mat_b shapes cannot be multiplied"),
    ):
        yield error(message, *as_v2(a, b, scale_a, scale_b, None, BF16, dims))
    for scales, labels, message in (
        ([scale_a], [], "scale_a and recipe_a must have the same length"),
        ([scale_a], [9], "recipe_a must hold ScalingType values"),
        ([scale_a, scale_a], [ROWWISE, ROWWISE], "scale_a must be one tensor"),
    ):
        yield error(message, a, b, scales, labels, [], [scale_b], [ROWWISE], [], None, BF16)


def opinfo(name, ref, sample, errors):
    return OpInfo(
        name,
        op=getattr(torch, name),
        ref=ref,
        dtypes=torch.testing._internal.common_dtype._dispatch_dtypes((E4M3, E5M2)),
        sample_inputs_func=sample,
        error_inputs_func=errors,
        supports_autograd=False,
    )


op_db = [
    opinfo("_scaled_mm", reference.scaled_mm, sample_v1, errors_v1),
    opinfo("_scaled_mm_v2", reference.scaled_mm_v2, sample_v2, errors_v2),
]
