"""The eager scaled GEMM: a persistent grid of programs over the shared main loop."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.config import Access, GemmConfig
from torch_fp8_ascend.kernels.mainloop import finish_tile, sum_splits, tile_origin, tile_product
from torch_fp8_ascend.kernels.scales import load_scale
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.sizes import needs_long_offsets


# fmt: off
@triton.jit
def _write_tile(
    tile: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACCESS_A: tl.constexpr, ACCESS_B: tl.constexpr,
    WIDEN: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr, SPLITS: tl.constexpr,
    RECIPE_A: tl.constexpr, RECIPE_B: tl.constexpr, SATURATE_AT: tl.constexpr,
) -> None:
    m0, n0 = tile_origin(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
    acc = tile_product(a, b, m0, n0, M, N, K, stride_a, stride_b, BLOCK_M, BLOCK_N, BLOCK_K,
                       ACCESS_A, ACCESS_B, WIDEN, PROMOTE_EVERY, SWAP, SPLITS)
    m = m0 + tl.arange(0, BLOCK_M)
    n = n0 + tl.arange(0, BLOCK_N)
    if scale_a is not None:
        acc = acc * load_scale(scale_a, m, M, RECIPE_A, 1)
    acc = acc * load_scale(scale_b, n, N, RECIPE_B, 0)
    acc = finish_tile(acc, n, N, bias, scale_result, SATURATE_AT)
    mask = (m[:, None] < M) & (n[None, :] < N)
    tl.store(out + m[:, None] * stride_out + n[None, :], acc.to(out.dtype.element_ty), mask)


# M is the token count: specialising on it would compile again as batches change.
@triton.jit(do_not_specialize=["M"])
def scaled_mm_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACCESS_A: tl.constexpr, ACCESS_B: tl.constexpr,
    WIDEN: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr, SPLITS: tl.constexpr,
    RECIPE_A: tl.constexpr, RECIPE_B: tl.constexpr, SATURATE_AT: tl.constexpr,
    FLATTEN: tl.constexpr, LONG_OFFSETS: tl.constexpr,
) -> None:
    if LONG_OFFSETS:
        stride_a = tl.cast(stride_a, tl.int64)
        stride_b = tl.cast(stride_b, tl.int64)
        stride_out = tl.cast(stride_out, tl.int64)
    if SPLITS > 1:
        out += tl.program_id(1) * M * stride_out
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    # Two loops, because Triton-Ascend 3.2 refuses the `flatten` keyword whatever its value.
    if FLATTEN:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _write_tile(tile, a, b, out, scale_a, scale_b, bias, scale_result, M, N, K,
                        stride_a, stride_b, stride_out, BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M,
                        ACCESS_A, ACCESS_B, WIDEN, PROMOTE_EVERY, SWAP, SPLITS,
                        RECIPE_A, RECIPE_B, SATURATE_AT)
    else:
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            _write_tile(tile, a, b, out, scale_a, scale_b, bias, scale_result, M, N, K,
                        stride_a, stride_b, stride_out, BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M,
                        ACCESS_A, ACCESS_B, WIDEN, PROMOTE_EVERY, SWAP, SPLITS,
                        RECIPE_A, RECIPE_B, SATURATE_AT)


@triton.jit(do_not_specialize=["M"])
def sum_splits_kernel(
    partials: tl.tensor, out: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    M: tl.tensor, N: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, SATURATE_AT: tl.constexpr,
) -> None:
    m = tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = sum_splits(partials, m, n, M, N, SPLITS)
    acc = finish_tile(acc, n, N, bias, scale_result, SATURATE_AT)
    rows = out + m[:, None] * tl.cast(stride_out, tl.int64)
    tl.store(rows + n[None, :], acc.to(out.dtype.element_ty), (m[:, None] < M) & (n[None, :] < N))
# fmt: on


def launch_gemm(
    gemm: Gemm,
    config: GemmConfig,
    *,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None,
    scale_result: torch.Tensor | None,
) -> None:
    """Run the kernel on the current device and stream.

    `a` is (M, K) and `b` is (N, K), laid out as `config` says. `out` is row-major, and the other
    tensors are contiguous.
    """
    tile, splits = config.tile, config.splits
    finish = {"bias": bias, "scale_result": scale_result, "SATURATE_AT": FP8_MAX.get(out.dtype)}
    sums = out if splits == 1 else out.new_empty((splits * gemm.m, gemm.n), dtype=torch.float32)
    scaled_mm_kernel[(min(config.max_programs, tile.count(gemm.m, gemm.n)), splits)](
        a=_source(a, config.access_a, [tile.m, tile.k]),
        b=_source(b, config.access_b, [tile.n, tile.k]),
        out=sums,
        scale_a=scale_a,
        scale_b=scale_b,
        M=gemm.m,
        N=gemm.n,
        K=gemm.k,
        stride_a=_run_stride(a, config.access_a),
        stride_b=_run_stride(b, config.access_b),
        stride_out=_run_stride(sums, "k_contiguous"),
        RECIPE_A=gemm.a.recipe.value,
        RECIPE_B=gemm.b.recipe.value,
        LONG_OFFSETS=needs_long_offsets(a, b, sums),
        **(finish if splits == 1 else dict.fromkeys(finish)),
        **config.constexprs(),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    if splits > 1:
        sum_splits_kernel[(tile.count(gemm.m, gemm.n),)](
            partials=sums,
            out=out,
            M=gemm.m,
            N=gemm.n,
            stride_out=_run_stride(out, "k_contiguous"),
            BLOCK_M=tile.m,
            BLOCK_N=tile.n,
            SPLITS=splits,
            **finish,
        )


def _source(operand: torch.Tensor, access: Access, block: list[int]) -> object:
    if access != "descriptor":
        return operand
    from triton.tools.tensor_descriptor import TensorDescriptor  # absent in Triton-Ascend 3.2

    return TensorDescriptor(operand, operand.shape, [_run_stride(operand, access), 1], block)


def _run_stride(matrix: torch.Tensor, access: Access) -> int:
    """The step between contiguous runs. A lone run reports any stride, so it gets its length."""
    outer = 1 if access == "row_contiguous" else 0
    return max(matrix.stride(outer), matrix.shape[1 - outer])
