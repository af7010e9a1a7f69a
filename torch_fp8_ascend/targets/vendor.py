"""Which GEMMs CANN's aclnnQuantMatmulV5 takes on the 950, by its manual and torch_npu's checks."""

import torch

from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, WIDE_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.plan import Memory

_LARGE_M = 512


def supports(gemm: Gemm, bias: torch.dtype | None) -> bool:
    """Once ops/vendor.py has adapted the output type, the bias and the scales."""
    if gemm.groups or gemm.a.dtype not in FP8_DTYPES:
        return False
    return gemm.span != 128 or (gemm.b.recipe is Recipe.BLOCK_128X128 and bias is None)


def keeps(gemm: Gemm, memory: Memory, bias: torch.dtype | None) -> bool:
    """Whether a supported GEMM is large and worked on stock torch_npu, so must not get slower."""
    if gemm.m < _LARGE_M or gemm.out_dtype not in WIDE_DTYPES:
        return False
    if gemm.a.dtype == gemm.b.dtype == torch.float8_e5m2:  # CANN takes it; `_scaled_mm` did not
        return False
    if bias is not None and (bias != gemm.out_dtype or bias == torch.float32):
        return False
    if gemm.span == 32:
        return gemm.a.grid.layout == gemm.b.grid.layout == "pairs"
    if gemm.a.recipe is gemm.b.recipe is Recipe.ROWWISE:
        return gemm.a.dtype == gemm.b.dtype and memory.a_k_contiguous and memory.b_k_contiguous
    return True
