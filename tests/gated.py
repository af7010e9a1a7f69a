"""An epilogue that the package does not ship: the example in docs/architecture.md."""

import dataclasses

import torch
import triton
import triton.language as tl

from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.planner import plan_gemm
from torch_fp8_ascend.kernels.codecs import downcast
from torch_fp8_ascend.kernels.gemm.builder import Fusion
from torch_fp8_ascend.kernels.quantize.formula import magnitude_bits, scale_for
from torch_fp8_ascend.runtime.gemm_execution import lay_out
from torch_fp8_ascend.scaling.call import bind_grouped_v1, bind_v1
from torch_fp8_ascend.scaling.describe import describe


# fmt: off
@triton.jit
def gate_and_quantize(acc, acc2, scale_result, out, out2, stride_out, m0, n0, M, N,
                      BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr):
    """relu(gate) * up in FP8, with a scale for each row of the tile."""
    m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
    hidden = tl.where(n[None, :] < N, tl.maximum(acc, 0.0) * acc2, 0.0)
    scale = scale_for(tl.max(magnitude_bits(hidden), 1), LIMIT=LIMIT)
    tl.store(out2 + n0 // BLOCK_N * stride_out + m, scale, m < M)
    data = downcast(tl.div_rn(hidden, scale[:, None]), out, LIMIT=LIMIT)
    tl.store(out + m[:, None] * stride_out + n[None, :], data, (m[:, None] < M) & (n[None, :] < N))
# fmt: on


def gated_mm(gate, up):
    """Two calls with one A and an FP8 output. Gives data, scales as (tiles, M), and a tile's N."""
    bind = bind_grouped_v1 if gate[1].dim() == 3 else bind_v1
    gemm, target = describe(bind(*gate)), backends.target_for(gate[0].device)
    (inputs, request), (second, _) = lay_out(bind(*gate), gemm), lay_out(bind(*up), gemm)
    configs = plan_gemm(target, dataclasses.replace(request, gated=True))
    config = min(configs, key=lambda x: x.tile.area)
    out = gate[0].new_empty(gemm.out_shape, dtype=gemm.out_dtype)
    scales = torch.empty(-(-gemm.n // config.tile.n), gemm.n, device=out.device)
    fusion = Fusion(gate_and_quantize, second.b, second.bias, scales)
    for launch in target.builder(gemm, config).launches(inputs, out, fusion):
        launch.run(target.options(config))
    return out, scales[:, : gemm.m], config.tile.n
