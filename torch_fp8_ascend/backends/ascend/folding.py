"""Weight-only experts that fold block scales into bf16 weights, so that sums stay in L0C.

On a 910B, scaling each block's product takes it through L2 to a vector core, and its place in UB
keeps tiles short. A tall tile decodes each weight fewer times.

Each scale is taken 2**40 times too large, so that no weight underflows. An overflow becomes a NaN,
which reaches the mixture's output. The mixture is then redone with loops that scale products.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.experts.builder import ExpertsBuilder
from torch_fp8_ascend.kernels.experts.routing import combine_kernel
from torch_fp8_ascend.kernels.experts.scheduler import experts_mm_kernel
from torch_fp8_ascend.kernels.gemm.builder import GemmBuilder
from torch_fp8_ascend.kernels.gemm.scales import along
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.quantize.formula import magnitude_bits
from torch_fp8_ascend.kernels.slots import BLOCK_SCALE_B, DECODE_B, LOAD_A, LOAD_B, PAD_HINT
from torch_fp8_ascend.kernels.unpacking.passes import any_raised_in_turn


# fmt: off
@triton.jit
def folding_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """A step is one block. Reshaping a longer one would leave one vector core all the work."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = DECODE_B(LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K))
        block = k0 // BLOCK_K
        scale = BLOCK_SCALE_B(blocks_b, row_stride_b, k_stride_b, n0, N, block, ROWS=BLOCK_N)
        folded = (w.to(tl.float32) * along(_enlarged(scale), AXIS=0)).to(tl.bfloat16)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        PAD_HINT(x)
        acc = tl.dot(x, tl.trans(folded), acc)
    return acc * 2.0**-40 + acc * 0.0  # an activation could hide an infinity, but not a NaN


@triton.jit
def _enlarged(scale: tl.tensor) -> tl.tensor:
    """e8m0's largest codes, and NaN's, become infinity."""
    if scale.dtype == tl.uint8:
        large = (tl.minimum(scale.to(tl.int32) + 40, 255) << 23).to(tl.float32, bitcast=True)
    else:
        large = scale * 2.0**40
    return large


@triton.jit(do_not_specialize=["tokens"])
def find_nan_kernel(
    out: tl.tensor, flags: tl.tensor, tokens: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr
) -> None:
    largest = tl.zeros((BLOCK_K,), tl.int32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        for k0 in range(0, K, BLOCK_K):
            k = k0 + tl.arange(0, BLOCK_K)
            found = tl.load(out + tl.cast(index, tl.int64) * K + k, k < K, 0.0)
            largest = tl.maximum(largest, magnitude_bits(found.to(tl.float32)))
    tl.store(flags + tl.program_id(0), tl.maximum(tl.max(largest) - 0x7F800000, 0))


@triton.jit
def _if_raised(flags: tl.tensor, count: tl.tensor, FLAGS: tl.constexpr) -> tl.tensor:
    return tl.where(any_raised_in_turn(flags, flags, FLAGS=FLAGS) > 0, count, 0)


@triton.jit(do_not_specialize=["groups"])
def redo_experts_mm_kernel(
    flags: tl.tensor, N: tl.tensor, K: tl.tensor, offs: tl.tensor, groups: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, b: tl.tensor, stride_b: tl.tensor, blocks_b: tl.tensor,
    row_stride_b: tl.tensor, k_stride_b: tl.tensor, step_b: tl.tensor, step_blocks_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr, GATED: tl.constexpr, FLAGS: tl.constexpr,
) -> None:
    experts_mm_kernel(N, K, offs, _if_raised(flags, groups, FLAGS), a, stride_a, None, None,
                      b, stride_b, None, blocks_b, 0, 0, row_stride_b, k_stride_b,
                      step_b, 0, step_blocks_b, scale_result, out, None, stride_out,
                      BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=None,
                      LONG_OFFSETS=LONG_OFFSETS, GROUP_M=GROUP_M, GATED=GATED)


@triton.jit(do_not_specialize=["tokens", "experts"])
def redo_combine_kernel(
    flags: tl.tensor, rows: tl.tensor, ids: tl.tensor, places: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, top_k: tl.tensor, experts: tl.tensor, K: tl.tensor,
    BLOCK_K: tl.constexpr, FLAGS: tl.constexpr,
) -> None:
    combine_kernel(rows, ids, places, out, _if_raised(flags, tokens, FLAGS), top_k, experts, K,
                   BLOCK_K=BLOCK_K)
# fmt: on


class FoldingExpertsBuilder(ExpertsBuilder):
    def redo(
        self, first: GemmBuilder, second: GemmBuilder, gated: torch.Tensor, out: torch.Tensor
    ) -> list[Launch]:
        """Unless `out` holds a NaN, the last three launches return at once. The host never asks."""
        routing, (tokens, hidden) = self.config.routing, out.shape
        flags = self.ids.new_empty(routing.max_programs, dtype=torch.int32)
        sizes = {"tokens": tokens, "K": hidden, "BLOCK_K": routing.k}
        find = Launch(find_nan_kernel, (len(flags), 1, 1), [flags], out=out, flags=flags, **sizes)
        raised: dict[str, Any] = {"flags": flags, "FLAGS": len(flags)}
        one, two = (
            (redo_experts_mm_kernel, x.config.max_programs, raised) for x in (first, second)
        )
        gemms, combine = (self.gated(first, gated, one), self.down(second, two)), self.combine(out)
        for launch in gemms:
            launch.scratch = ()  # they write over the first try's
        combine = Launch(redo_combine_kernel, combine.grid, **combine.arguments, **raised)
        return [find, *gemms, combine]
