"""Every kernel that the package ships for block scales and for groups."""

import itertools
import os
from unittest import mock

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests import epilogues, recipes
from tests.ascend_compile.launching import at_every_tile, at_largest_tile, every_launch
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    E5M2,
    FP4,
    FP16,
    FP32,
    MX,
    NV,
    block_call,
    grouped_call,
    randn,
    scale,
)

SIZE, MIXED = (40, 48, 288), (E4M3, E5M2)


def block_variants():
    """Each is (recipes, layout, dtypes, ...) and an output type."""
    return {
        "1x128 by 128x128": ((DEEPSEEK,), BF16),
        "1x128 by 1x128, transposed": (
            (("1x128",) * 2, "strided", (E4M3,) * 2, "mn_major"),
            FP32,
        ),
        "128x128 by 1x128, mixed": ((DEEPSEEK[::-1], "strided", MIXED), FP32),
        "128x128 by 128x128, fp8 out": ((("128x128",) * 2, "padded", (E5M2,) * 2), E4M3),
        "MX pairs": ((MX, "pairs"), BF16),
        "MX swizzled": ((MX, "swizzled"), FP32),
        "MX swizzled, mixed": ((MX, "swizzled", MIXED), FP32),
        "MXFP4": ((MX, "strided", (FP4, FP4)), FP16),
        "NVFP4": ((NV, "swizzled", (FP4, FP4)), FP32),
    }


def block_jobs():
    def fullest(call, x):
        return epilogues.FUSED["as much as fits"](torch._scaled_mm_v2(*call), x)

    x = epilogues.operands(*SIZE[:2])
    for name, (how, out_dtype) in block_variants().items():
        call = *block_call(2, SIZE, *how), randn(SIZE[1]), out_dtype
        native = call[0].dtype == call[1].dtype != FP4
        yield from at_every_tile(f"eager {name}", native, torch._scaled_mm_v2, *call)
        yield at_largest_tile(f"template {name} + as much as fits", native, fullest, call, x)
    op = torch.ops.fp8_ascend.weight_only_linear
    for recipe, wide in (("128x128", BF16), ("1x128", FP16), ("1x32", BF16), ("rowwise", FP16)):
        call = randn(40, 288, dtype=wide), *fp8.quantize(randn(48, 288), recipe), randn(48)
        yield from at_every_tile(f"weight-only {recipe}, {wide}", False, op, *call)
    sizes = itertools.product(("1x128", "128x128", "1x32"), ((40, BF16), (1100, FP32)))
    for recipe, (k, wide) in (*sizes, ("1x32", (1, BF16))):
        x = randn(3, k, dtype=wide)
        yield from every_launch(f"quantize {recipe}, K={k}", fp8.quantize, x, recipe)
        quantized = fp8.quantize(x, recipe)
        yield from every_launch(f"dequantize {recipe}, K={k}", fp8.dequantize, *quantized, wide)
    yield from every_launch("cast", torch.ops.fp8_ascend.cast, randn(3, 9000), scale(), E4M3)


def grouped_jobs():
    rows = ("rowwise",) * 2
    for cut, recipes_, layout, dtypes, out_dtype in (
        ("m", rows, "strided", (E4M3,) * 2, BF16),
        ("m", DEEPSEEK, "strided", (E4M3,) * 2, BF16),
        ("m", MX, "pairs", (E4M3,) * 2, BF16),
        ("m", DEEPSEEK[::-1], "strided", MIXED, FP32),
        ("n", MX, "swizzled", (E5M2,) * 2, E4M3),
        (None, rows, "strided", MIXED, FP32),
        ("k", rows, "strided", (E4M3,) * 2, BF16),
        ("k", rows, "strided", MIXED[::-1], FP32),
        ("k", ("1x128",) * 2, "strided", (E4M3,) * 2, FP32),
        ("k", MX, "swizzled", (E4M3,) * 2, BF16),
    ):
        call = (
            *grouped_call(
                1, cut, (7, 41), (48, 48, 48 if cut == "k" else 160), recipes_, layout, dtypes
            ),
            randn(2, 48),
            None,
            out_dtype,
        )
        native = dtypes[0] == dtypes[1]
        name = (
            f"grouped along {cut}, {' by '.join(recipes_)}, {layout}{'' if native else ', mixed'}"
        )
        yield from at_every_tile(name, native, torch._scaled_grouped_mm, *call)
    yield from tail_jobs()


def tail_jobs():
    for n, out_dtype in itertools.product((48, 41), (BF16, FP32)):
        call = *grouped_call(1, "m", (7, 30), (48, n, 64), ("rowwise",) * 2), None, None, out_dtype
        with mock.patch.dict(os.environ, TORCH_FP8_ASCEND_BACKEND="vendor"):
            name = f"zeros after the vendor's groups, N={n}, {out_dtype}"
            jobs = list(every_launch(name, torch._scaled_grouped_mm, *call))
        yield from jobs


def block_fusion_jobs():
    def layer(quantize, before, after):
        return lambda x, gain, more, *weights: after(
            recipes.block_linear(quantize(before(x, gain)), *weights), more
        )

    def arguments(m, k, width, dtype, n):
        weights = randn(n, k, dtype=E4M3), scale(-(-n // 128), k // 128), randn(n)
        x, gain = randn(m, width * k, dtype=dtype), randn(k, dtype=dtype)
        return x, gain, epilogues.operands(m, n), *weights

    for quantize, m in itertools.product(recipes.BLOCK_SPELLINGS, (5, 20)):
        function = layer(quantize, lambda x, gain: x, lambda y, more: F.gelu(y))
        call = arguments(m, 384, 1, BF16, 48)
        yield from every_launch(f"fused {quantize.__name__}, M={m}", function, *call, compile={})
    producers = {
        "RMSNorm": (recipes.rms_norm, 1),
        "SiLU": (lambda x, gain: recipes.silu_and_multiply(x), 2),
    }
    for (name, (before, width)), (m, k, n) in itertools.product(
        producers.items(), ((1, 4096, 48), (16, 256, 4096), (17, 2048, 48), (17, 8320, 48))
    ):
        function = layer(recipes.in_blocks, before, epilogues.FUSED["as much as fits"])
        call = arguments(m, k, width, FP32, n)
        yield from every_launch(f"fused {name}, 1x128, M={m}, K={k}", function, *call, compile={})
