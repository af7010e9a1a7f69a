"""The kernels that name no FP8 type: all that a 910B runs, and a 950's last resort."""

import itertools
import os
from unittest import mock

import torch

import torch_fp8_ascend as fp8
from tests import epilogues, recipes
from tests.ascend_compile.capture import job_for
from tests.ascend_compile.launching import (
    at_every_tile,
    at_largest_tile,
    every_launch,
    launch_at_tile,
)
from tests.ascend_compile.shipped import BY_ROW, gemm_then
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
    gemm_inputs,
    grouped_call,
    randn,
    scale,
)

SIZE, MIXED = (40, 48, 288), (E4M3, E5M2)


def gemm_calls():
    v1, v2, grouped = torch._scaled_mm, torch._scaled_mm_v2, torch._scaled_grouped_mm
    bias = randn(48)
    weight_only, x = torch.ops.fp8_ascend.weight_only_linear, randn(40, 288, dtype=BF16)
    rows = ("rowwise",) * 2
    return {
        "rowwise": (v1, *gemm_inputs(*SIZE), bias, None, BF16),
        "mixed, transposed": (v1, *gemm_inputs(*SIZE, MIXED, BY_ROW), bias, None, FP32),
        "fp8 out": (v1, *gemm_inputs(*SIZE), bias, scale(), E4M3),
        "1x128 by 128x128": (v1, *block_call(1, SIZE, DEEPSEEK), bias, None, BF16),
        "1x128 by 1x128": (v2, *block_call(2, SIZE, ("1x128",) * 2), bias, BF16),
        "weight-only": (weight_only, x, randn(48, 288, dtype=E4M3), scale(48, 1), bias),
        "weight-only 128x128": (weight_only, x, randn(48, 288, dtype=E4M3), scale(1, 3), None),
        "MX": (v1, *block_call(1, SIZE, MX, "pairs"), None, None, FP16),
        "MXFP4": (v1, *block_call(1, SIZE, MX, "swizzled", (FP4, FP4)), None, None, BF16),
        "NVFP4": (v1, *block_call(1, SIZE, NV, "swizzled", (FP4, FP4)), None, None, BF16),
        "grouped": (grouped, *grouped_call(1, "m", (7, 33), SIZE, rows)),
        "grouped 128-block": (grouped, *grouped_call(1, "m", (7, 33), SIZE, DEEPSEEK)),
        "grouped along k": (grouped, *grouped_call(1, "k", (88, 200), SIZE, rows)),
    }


def conversion_jobs(dtypes):
    recipes_ = "tensorwise", "rowwise", "1x128", "128x128", "1x32"
    for recipe, (k, wide, narrow) in itertools.product(recipes_, dtypes):
        x = randn(3, k, dtype=wide)
        yield from every_launch(f"quantize {recipe}, K={k}", fp8.quantize, x, recipe, narrow)
        quantized = fp8.quantize(x, recipe, narrow)
        yield from every_launch(f"dequantize {recipe}, K={k}", fp8.dequantize, *quantized, wide)
    yield from every_launch("quantize_with_transpose", fp8.quantize_with_transpose, x, "rowwise")
    yield from every_launch("cast", torch.ops.fp8_ascend.cast, x, scale(), narrow)


def compiled_jobs():
    def layer(x, gain, more, *weights):
        quantized = recipes.multiply(recipes.rms_norm(x, gain), True)
        return epilogues.FUSED["as much as fits"](recipes.linear(quantized, *weights), more)

    def block_layer(x, *weights):
        return recipes.block_linear(recipes.in_blocks(x), *weights).relu()

    fullest, calls = gemm_then(epilogues.FUSED["as much as fits"]), gemm_calls()
    for name in ("rowwise", "1x128 by 128x128"):
        call = calls[name][1:], epilogues.operands(*SIZE[:2])
        yield at_largest_tile(f"template {name} + as much as fits", False, fullest, *call)
    wide = (
        (*block_call(1, (20, 48, 384), DEEPSEEK), randn(48), None, FP32),
        epilogues.operands(20, 48),
    )
    masks = gemm_then(epilogues.FUSED["conditions"])
    yield at_largest_tile("template 128-block + conditions", False, masks, *wide, dynamic=True)
    for m, k in ((1, 4096), (16, 256), (17, 4096)):
        n = 2560 if m == 16 else 48
        weights = randn(n, k, dtype=E4M3), scale(1, n)
        call = randn(m, k), randn(k), epilogues.operands(m, n), *weights
        yield from every_launch(f"fused RMSNorm, M={m}", layer, *call, compile={})
        call = randn(m, k), weights[0], scale(-(-n // 128), k // 128)
        yield from every_launch(f"fused 1x128, M={m}", block_layer, *call, compile={})


def as_bytes(jobs):
    return [job | {"name": f"bytes: {job['name']}", "bytes": True} for job in jobs]


def byte_jobs():
    for name, call in gemm_calls().items():
        yield from as_bytes(at_every_tile(name, False, *call))
    split = *gemm_inputs(5, 48, 8200), randn(48), scale(), E5M2
    yield from as_bytes(every_launch("split K", torch._scaled_mm, *split))
    yield from as_bytes(conversion_jobs([(2048, BF16, E5M2), (2100, FP32, E4M3)]))
    yield from as_bytes(compiled_jobs())


def fallback_jobs():
    """On a 950, the tiles are those of the 910B, so the largest will do."""
    with mock.patch.dict(os.environ, TORCH_FP8_ASCEND_FORCE="bytes"):
        for name, call in gemm_calls().items():
            yield from as_bytes([job_for(launch_at_tile(-1, *call)[0], name)])
        yield from as_bytes(conversion_jobs([(8200, FP32, E4M3)]))
        yield from as_bytes(compiled_jobs())
