"""Every kernel that the package ships for tensorwise and rowwise scales on the 950."""

import itertools

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests import epilogues, recipes
from tests.ascend_compile.launching import (
    at_every_tile,
    at_largest_tile,
    every_launch,
    launches_at_every_tile,
)
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, gemm_inputs, randn, scale

BY_ROW = ("mn_major", "mn_major")


def gemm_variants(k):
    """Between them, each value of each switch, and the pairs that take most memory."""
    size = 40, 48, k
    a, b, *rowwise = gemm_inputs(*size)
    bias = randn(48)
    far = torch.empty(2**31 + 2**28, dtype=torch.uint8, device="npu").view(E4M3)
    return {
        "tensorwise": (a, b, scale(), scale(), None, None, FP16),
        "rowwise, bias": (a, b, *rowwise, bias.bfloat16(), None, BF16),
        "fp32 out": (a, b, *rowwise, bias, None, FP32),
        "e5m2, fp8 out": (*gemm_inputs(*size, (E5M2, E5M2)), bias, scale(), E4M3),
        "transposed": (*gemm_inputs(*size, layouts=BY_ROW), bias, None, BF16),
        "long offsets": (
            far.as_strided(a.shape, (2**26 - 2**23, 1)),
            b,
            *rowwise,
            None,
            None,
            E5M2,
        ),
        "mixed": (*gemm_inputs(*size, (E4M3, E5M2)), bias, None, FP32),
        "mixed, transposed": (*gemm_inputs(*size, (E5M2, E4M3), BY_ROW), bias, None, BF16),
    }


def gemm_then(epilogue):
    return lambda call, x: epilogue(torch._scaled_mm(*call), x)


def gemm_jobs():
    variants, x = gemm_variants(k=1100), epilogues.operands(40, 48)
    plain, fullest = gemm_then(lambda y, x: y), gemm_then(epilogues.FUSED["as much as fits"])
    for name, call in variants.items():
        native = call[0].dtype == call[1].dtype
        yield from at_every_tile(f"eager {name}", native, torch._scaled_mm, *call)
        yield at_largest_tile(f"template {name}", native, plain, call, x)
        yield at_largest_tile(f"template {name} + as much as fits", native, fullest, call, x)
    for name, call in gemm_variants(k=80).items():  # with no loop left, memory is planned anew
        native = call[0].dtype == call[1].dtype
        yield at_largest_tile(f"template {name}, one K step", native, plain, call, x)
        yield at_largest_tile(f"template {name}, one K step + as much", native, fullest, call, x)
    mixed = gemm_variants(k=80)["mixed, transposed"]
    yield from at_every_tile(
        "template mixed + as much as fits", False, fullest, mixed, x, compile={}
    )
    usual = variants["rowwise, bias"]
    yield from at_every_tile("template + as much as fits", True, fullest, usual, x, compile={})
    yield at_largest_tile("template, dynamic sizes", True, fullest, usual, x, dynamic=True)
    for name, epilogue in (epilogues.FUSED | epilogues.UNFUSED_ON_ASCEND).items():
        kind = "+" if name in epilogues.FUSED else "before"
        yield at_largest_tile(f"template {kind} {name}", True, gemm_then(epilogue), usual, x)


def eager_op_jobs():
    for k, recipe in itertools.product((20, 8192, 9000), ("rowwise", "tensorwise")):
        x = randn(40, k, dtype=BF16 if k == 20 else FP32)
        data, scales = fp8.quantize(x, recipe, E5M2 if k == 20 else E4M3)
        yield from every_launch(f"quantize {recipe}, K={k}", fp8.quantize, x, recipe, data.dtype)
        yield from every_launch(
            f"dequantize {recipe}, K={k}", fp8.dequantize, data, scales, x.dtype
        )
        if k == 8192:
            name = f"quantize_with_transpose {recipe}"
            yield from every_launch(name, fp8.quantize_with_transpose, x[:, :200], recipe)
    for dtype in (E4M3, E5M2):
        call = randn(40, 1100, dtype=BF16), randn(48, 1100, dtype=dtype), scale(48)
        yield from at_every_tile(f"weight-only {dtype}", False, fp8.bf16fp8bf16_fast_gemv, *call)
    split = *gemm_inputs(5, 48, 16500), randn(48), scale(), E4M3
    yield from every_launch("eager split K", torch._scaled_mm, *split, native=True)
    yield from launches_at_every_tile("eager, long K", torch._scaled_mm, *split)
    call = (
        gemm_then(epilogues.FUSED["as much as fits"]),
        (*split[:-1], BF16),
        epilogues.operands(5, 48),
    )
    yield from every_launch("template split K + as much as fits", *call, compile={}, native=True)


def fusion_jobs():
    def layer(quantize, rowwise, before=lambda x, gain: x, after=lambda y, x: F.gelu(y)):
        return lambda x, gain, more, *weights: after(
            recipes.linear(quantize(before(x, gain), rowwise), *weights), more
        )

    def arguments(m, k, width=1, dtype=BF16, n=48):
        weights = randn(n, k, dtype=E4M3), scale(1, n), randn(n)
        return (
            randn(m, width * k, dtype=dtype),
            randn(k, dtype=dtype),
            epilogues.operands(m, n),
            *weights,
        )

    for quantize, m in itertools.product(recipes.SPELLINGS, (5, 40)):
        rowwise = recipes.SPELLINGS.index(quantize) % 2 == 0
        name = f"fused {quantize.__name__}, {'rowwise' if rowwise else 'tensorwise'}, M={m}"
        yield from every_launch(name, layer(quantize, rowwise), *arguments(m, 1100), compile={})
    for k, rowwise in ((384, True), (2048, False)):
        name, function = f"fused, one short row, K={k}", layer(recipes.multiply, rowwise)
        yield from every_launch(name, function, *arguments(1, k), compile={})
    producers = {
        "RMSNorm": (recipes.rms_norm, 1),
        "SiLU": (lambda x, gain: recipes.silu_and_multiply(x), 2),
    }
    for (name, (before, width)), (m, k) in itertools.product(
        producers.items(), ((1, 4096), (16, 200), (40, 2048), (40, 4096), (40, 9000), (16, 16500))
    ):
        fullest = epilogues.FUSED["as much as fits"]
        function = layer(recipes.multiply, True, before, fullest)
        call = arguments(m, k, width, FP32, n=4096 if k <= 4096 and m <= 16 else 48)
        yield from every_launch(f"fused {name}, M={m}, K={k}", function, *call, compile={})
    small = layer(recipes.multiply, False, recipes.rms_norm)
    for m, k in ((40, 200), (17, 1900)):
        name = f"fused RMSNorm, tensorwise in one kernel, K={k}"
        yield from every_launch(name, small, *arguments(m, k, dtype=FP32), compile={})
    for m in (5, 40):
        function = layer(recipes.multiply, False, recipes.rms_norm)
        name = f"fused RMSNorm, tensorwise, dynamic M={m}"
        yield from every_launch(name, function, *arguments(m, 1100), compile={"dynamic": True})
    call = (
        randn(16, 200),
        randn(200),
        epilogues.operands(16, 4096),
        randn(4096, 200, dtype=E5M2),
        scale(1),
    )
    mixed = layer(recipes.multiply, True, recipes.rms_norm, fullest)
    yield from every_launch("fused RMSNorm, mixed operands, M=16", mixed, *call, compile={})
    for k in (200, 4096):
        function = layer(
            recipes.multiply,
            False,
            lambda x, gain: recipes.rms_norm(recipes.silu_and_multiply(x), gain),
            fullest,
        )
        call = arguments(16, k, 2, FP32, n=4096)
        yield from every_launch(f"fused SiLU and RMSNorm, M=16, K={k}", function, *call, compile={})
    for k in (1024, 9000):
        call = [randn(40, k) for _ in range(4)], randn(48, k, dtype=E4M3), scale(1, 48)
        yield from every_launch(
            f"fused, eight blocks, K={k}", recipes.eight_blocks, *call, compile={}
        )
