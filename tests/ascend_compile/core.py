"""A few kernels for `make quick`, on either chip, with the epilogue that the docs add."""

import torch

import torch_fp8_ascend as fp8
from tests.ascend_compile.launching import every_launch
from tests.gated import gated_mm
from tests.inputs import BF16, DEEPSEEK, E4M3, block_call, gemm_inputs, grouped_call, randn

SIZE = 40, 48, 288


def down_columns(x, weight, weight_scale):
    scales = x.abs().amax(0, keepdim=True) / 448
    data = (x / scales).to(E4M3).t().contiguous()
    return torch._scaled_mm(data, weight, scales.t(), weight_scale, out_dtype=BF16)


def core_jobs():
    _, weight, _, weight_scale = gemm_inputs(*SIZE)
    call = randn(SIZE[2], SIZE[0]), weight, weight_scale
    yield from every_launch("core: down columns", down_columns, *call, compile={})
    rowwise, bf16 = gemm_inputs(*SIZE), (None, None, BF16)
    for name, function, call in (
        ("rowwise", torch._scaled_mm, (*rowwise, *bf16)),
        ("128-block", torch._scaled_mm, (*block_call(1, SIZE, DEEPSEEK), *bf16)),
        ("grouped", torch._scaled_grouped_mm, grouped_call(1, "m", (7, 33), SIZE, DEEPSEEK)),
        ("quantize", fp8.quantize, (randn(40, 288), "1x128")),
        ("gated", gated_mm, [(*rowwise, None, None, E4M3)] * 2),
    ):
        yield from every_launch(f"core: {name}", function, *call)
