"""OpInfos for the ops that we serve: samples, bad inputs, and references."""

import itertools
import re

import numpy as np
import torch
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

import torch_fp8_ascend as fp8
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    E5M2,
    FP4,
    FP16,
    FP32,
    LAYOUTS,
    MX,
    NV,
    OUTPUTS,
    PAIRINGS,
    ROWWISE,
    TENSORWISE,
    as_v2,
    block_call,
    full,
    gemm_inputs,
    grouped_call,
    made_on,
    randn,
    rng,
    scale,
    to_device,
)
from torch_fp8_ascend.testing import conversions, layers, oracle
from torch_fp8_ascend.testing.conversions import Conversions
from torch_fp8_ascend.testing.mixtures import Mixtures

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


RAGGED, DECODE = (130, 140, 274), (3, 140, 160)  # a partial block on every edge


def block_calls(version, dtype):
    """Every row of the table of layouts, as (arguments up to the scales, bias, out_dtype)."""
    fp8, mixed = (dtype, dtype), (dtype, E5M2 if dtype == E4M3 else E4M3)
    mx_layouts = ("swizzled", "pairs", "strided")[: version + 1]
    cases = [
        *((RAGGED, pairing, ("strided", "padded")[version - 1], fp8) for pairing in PAIRINGS),
        (RAGGED, DEEPSEEK, ("padded", "strided")[version - 1], mixed, "mn_major", True),
        (DECODE, DEEPSEEK, "strided", fp8),
        ((5, 140, 48), DEEPSEEK, "strided", fp8),  # one block along K, so A's scales look rowwise
        ((4, 8, 0), DEEPSEEK, "strided", fp8),
        *((RAGGED, MX, layout, fp8) for layout in mx_layouts),
        (DECODE, MX, "swizzled", mixed),
        (DECODE, MX, "pairs", fp8, "odd_offset", True),
    ]
    if dtype == E4M3:
        cases += [
            *((DECODE, MX, layout, (FP4, FP4)) for layout in mx_layouts),
            ((130, 40, 50), MX, "swizzled", (FP4, FP4), "mn_major"),
            ((130, 140, 82), NV, "swizzled", (FP4, FP4)),
            (DECODE, NV, "swizzled", (FP4, FP4)),
        ]
    outputs = itertools.cycle((FP32, BF16, FP32, FP16, FP32, E5M2))
    for number, (case, out_dtype) in enumerate(zip(cases, outputs, strict=False)):
        yield block_call(version, *case), randn(case[0][1]) if number % 3 else None, out_dtype


def grouped_calls(version, dtype):
    """(arguments up to offs, bias, out_dtype), with empty and ragged groups in each cut."""
    rows, fp8 = ("rowwise", "rowwise"), (dtype, E4M3)
    sizes = 0, 135, 1, 0, 40
    shapes = {"m": (180, 24, 144), "n": (24, 180, 144), "k": (24, 40, 176), None: (20, 24, 144)}
    recipes = [(rows, "strided"), (DEEPSEEK, "padded"), (MX, "swizzled"), (MX, "pairs")]
    cases = [(cut, sizes, size, *how, fp8) for cut, size in shapes.items() for how in recipes]
    cases = cases if dtype == E4M3 else cases[version::5]
    if dtype == E4M3:
        cases += [
            ("m", (100, 140), (240, 140, 160), ("128x128", "1x128"), "strided", fp8),
            ("k", (100, 300, 7), (130, 24, 410), ("1x128", "1x128"), "strided", fp8),
            ("m", (3, 2), (5, 24, 96), MX, "swizzled", (FP4, FP4)),
            ("m", (0, 0), (0, 24, 32), rows, "strided", fp8),
            ("m", (3, 2), (6, 24, 0), rows, "strided", fp8),
        ]
    outputs = itertools.cycle((FP32, None, FP32, FP16, E4M3))
    for number, (case, out_dtype) in enumerate(zip(cases, outputs, strict=False)):
        bias_shape = (None, [case[2][1]], [len(case[1]), case[2][1]])[number % 3]
        yield grouped_call(version, *case), bias_shape and randn(*bias_shape), out_dtype


def sample_grouped_v1(op, device, dtype, requires_grad, **kwargs):
    for call, bias, out_dtype in grouped_calls(1, dtype):
        yield SampleInput(*call, bias, scale(), out_dtype)


def sample_grouped_v2(op, device, dtype, requires_grad, **kwargs):
    for call, bias, out_dtype in grouped_calls(2, dtype):
        yield SampleInput(*call, bias, out_dtype)


def sample_v1(op, device, dtype, requires_grad, **kwargs):
    for call, bias, out_dtype in block_calls(1, dtype):
        yield SampleInput(*call, bias=bias, out_dtype=out_dtype)
    for *tensors, bias, out_dtype in shared_calls(dtype):
        yield SampleInput(*tensors, bias=bias, out_dtype=out_dtype)
    for k, out_dtype in itertools.product((64, 0), (E4M3, E5M2, BF16)):
        tensors = gemm_inputs(24, 48, k, (dtype, E4M3))
        yield SampleInput(*tensors, randn(48), scale() * 400, out_dtype)
    yield SampleInput(*gemm_inputs(144, 272, 512, (dtype, E4M3)), None, None, FP32, True)


def sample_v2(op, device, dtype, requires_grad, **kwargs):
    for call, bias, out_dtype in block_calls(2, dtype):
        yield SampleInput(*call, bias, out_dtype)
    a, b, scale_a, _, _, scale_b, _, _ = block_call(2, DECODE, NV, "swizzled", (FP4, FP4))
    two_levels = ([*scales, scale(1)] for scales in (scale_a, scale_b))
    yield SampleInput(a, b, *(x for s in two_levels for x in (s, [2, 0], [1, 0])), None, FP32)
    a, b, *scales = block_call(2, (24, 400, 160), DEEPSEEK, dtypes=(dtype, E4M3))
    yield SampleInput(a.t(), b.t(), *scales, None, FP32, (0, 1))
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
        (dict(a=randn(16, 32, dtype=BF16)), "mat_a must be torch.float8_e4m3fn, "),
        (dict(b=b.view(torch.float8_e4m3fnuz)), "mat_b must be torch.float8_e4m3fn, "),
        (dict(scale_a=scale(15, 1)), "scale_a fits no"),
        (dict(scale_a=scale(1, 16)), "scale_a fits no"),
        (dict(scale_b=scale(47, 1)), "scale_b fits no"),
        (dict(scale_b=scale(1, 1, 1)), "scale_b fits no"),
        (dict(scale_a=scale_a.half()), "scale_a fits no"),
        (dict(bias=randn(47)), "bias must have N = 48 elements"),
        (dict(bias=full((48,), 1, torch.int32)), "bias must be torch.float32, "),
        (dict(out_dtype=torch.int8), "out_dtype must be torch.float32, "),
        (dict(out_dtype=torch.float64), "out_dtype must be torch.float32, "),
    ]
    if not a.is_cpu:
        changes.append((dict(scale_b=torch.ones(1, 48)), "scale_b must be on "))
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


def bad_grouped_calls():
    a, b, scale_a, scale_b, offs = grouped_call(1, "m", (5, 11), (16, 48, 32), ("rowwise",) * 2)
    good = dict(a=a, b=b, scale_a=scale_a, scale_b=scale_b, offs=offs, bias=None)
    for change, message in (
        (dict(a=a[0]), "must each be 2-D or 3-D"),
        (dict(offs=None), "offs must be given"),
        (dict(a=a.view(2, 8, 32)), "offs must be None"),
        (dict(offs=offs.long()), "offs must be torch.int32"),
        (dict(offs=offs[None]), "offs must be 1-D"),
        (dict(offs=offs[:1]), "mat_b and offs must have the same number of groups"),
        (dict(b=b[:, :16]), "mat_a and mat_b shapes cannot be multiplied"),
        (dict(scale_b=scale_b[0]), "scale_b fits no"),
        (dict(bias=randn(3, 48)), "bias must have N = 48 elements or shape (2, 48)"),
        *(
            [(dict(offs=torch.ones(2, dtype=torch.int32)), "offs must be on ")]
            if not a.is_cpu
            else []
        ),
    ):
        yield (good | change).values(), message


def errors_grouped_v1(op, device, **kwargs):
    for call, message in bad_grouped_calls():
        yield error(message, *call)


def errors_grouped_v2(op, device, **kwargs):
    for (*tensors, offs, bias), message in bad_grouped_calls():
        yield error(message, *as_v2(*tensors)[:-2], offs, bias)


def sample_quantize(op, device, dtype, requires_grad, **kwargs):
    shapes = [(5, 200), (130, 70)] + [(2, 3, 40), (33,)] * (op.name == "quantize")
    for number, (recipe, shape) in enumerate(itertools.product(conversions.RECIPES, shapes)):
        if len(shape) > (recipe == "128x128"):
            yield SampleInput(randn(*shape, dtype=dtype), recipe, (E4M3, E5M2)[number % 2])


def sample_dequantize(op, device, dtype, requires_grad, **kwargs):
    for recipe, wide in zip(conversions.RECIPES, itertools.cycle((FP32, BF16, FP16))):
        case = Conversions("dequantize", recipe, 130, 200, wide, dtype).draw(rng())
        data, scales, _ = to_device(case.args)
        scales.right = case.right
        yield SampleInput(data, scales, wide)


def sample_gemv(op, device, dtype, requires_grad, **kwargs):
    for (m, n, k), narrow, per_row in zip(
        SIZES, itertools.cycle((E4M3, E5M2)), itertools.cycle((1, 1, 0))
    ):
        a, b, scale_a, scale_b = gemm_inputs(m, n, k, (dtype, narrow))
        scales = (scale_a, scale_b.t()) if per_row else (scale(), scale(1))
        yield SampleInput(a, b.t(), *scales[dtype == BF16 :])


def gemv(x, w, *scales):
    scale_x, scale_w = (np.ones(1), *scales)[-2:]
    return oracle.scaled_mm(x, w.t(), scale_x, scale_w, out_dtype=BF16)


def sample_experts(op, device, dtype, requires_grad, **kwargs):
    dtypes = dtype, E4M3, FP32, torch.int64
    for recipe, tokens in zip(conversions.RECIPES, (3, 0, 1, 20, 2), strict=True):
        case = Mixtures(tokens, 2, 3, 136, 24, recipe, dtypes=dtypes).draw(rng())
        yield SampleInput(*to_device(case.args))


def errors_experts(op, device, **kwargs):
    x, *rest = to_device(Mixtures(3, 2, 3, 32, 16).draw(rng()).args)
    yield error("x must have shape (T, 32)", x[:, 1:], *rest)
    yield error("topk_ids must be", x, *rest[:5], rest[4], *rest[6:])


def errors_quantize(op, device, **kwargs):
    yield error("recipe must be 'tensorwise', ", randn(4, 32), "per_row", E4M3)
    yield error("x must be torch.float32, ", randn(4, 32, dtype=E4M3), "rowwise", E4M3)
    yield error("dtype must be torch.float8_e4m3fn or", randn(4, 32), "rowwise", torch.int8)


def errors_dequantize(op, device, **kwargs):
    yield error("scale must be one float32", randn(4, 32, dtype=E4M3), scale(32), BF16)
    yield error("data must be torch.float8_e4m3fn or", randn(4, 32), scale(), BF16)


def errors_gemv(op, device, **kwargs):
    is_wide = op.name.startswith("bf16")
    x, w, scales = (
        randn(2, 64, dtype=BF16 if is_wide else E4M3),
        randn(48, 64, dtype=E4M3),
        [scale()] * (not is_wide),
    )
    yield error("x must be (..., K) and w must be (N, K)", x, w.t(), *scales, scale())
    yield error("w_scale must have one element", x, w, *scales, scale(64))
    yield error("x must be torch.", randn(2, 64), w, *scales, scale())


def opinfo(op, ref, sample, errors, dtypes=(E4M3, E5M2)):
    def on_its_device(function):
        def inputs(op, device, *args, **kwargs):
            with made_on(device):
                return list(function(op, device, *args, **kwargs))

        return inputs

    return OpInfo(
        op.__name__,
        op=op,
        ref=ref,
        dtypes=torch.testing._internal.common_dtype._dispatch_dtypes(dtypes),
        sample_inputs_func=on_its_device(sample),
        error_inputs_func=on_its_device(errors),
        supports_autograd=False,
        supports_out=op.__name__.startswith("_scaled_mm"),
    )


op_db = [
    opinfo(torch._scaled_mm, oracle.scaled_mm, sample_v1, errors_v1),
    opinfo(torch._scaled_mm_v2, oracle.scaled_mm_v2, sample_v2, errors_v2),
    opinfo(torch._scaled_grouped_mm, oracle.grouped_mm, sample_grouped_v1, errors_grouped_v1),
    opinfo(torch._scaled_grouped_mm_v2, oracle.grouped_mm_v2, sample_grouped_v2, errors_grouped_v2),
]
# Of our own namespace. A reference gives a list where its op gives several results.
own_op_db = [
    opinfo(
        fp8.quantize, conversions.quantized, sample_quantize, errors_quantize, (FP32, FP16, BF16)
    ),
    opinfo(
        fp8.quantize_with_transpose,
        lambda x, *how: conversions.quantized(x, *how) + conversions.quantized(x.t(), *how),
        sample_quantize,
        errors_quantize,
        (BF16,),
    ),
    opinfo(
        fp8.dequantize, lambda _, scales, __: scales.right, sample_dequantize, errors_dequantize
    ),
    opinfo(
        torch.ops.fp8_ascend.fused_experts,
        lambda *args: layers.mixture(*args, exact=True),
        sample_experts,
        errors_experts,
        (FP32, FP16, BF16),
    ),
    opinfo(fp8.fp8fp8bf16_fast_gemv, gemv, sample_gemv, errors_gemv),
    opinfo(fp8.bf16fp8bf16_fast_gemv, gemv, sample_gemv, errors_gemv, (BF16,)),
]
