"""What a call asks of a chip."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import torch

from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_DTYPES

DECODE_ROWS = 16
_FEWEST_UNPACKED_ROWS = 128
_MOST_SCRATCH_BYTES = 2**30


@dataclass(frozen=True)
class Memory:
    """How the operands lie in memory."""

    a_k_major: bool
    b_k_major: bool
    aligned: bool  # the address and the stride of both
    a_computed: bool = False  # A is not in memory at all: the kernel computes it
    scales_k_major: bool = False  # both operands' block scales are
    scales_in_fours: bool = False  # both operands' MX scales lie four to an aligned word
    long_offsets: bool = False
    out_aligned: bool = False
    b_nz: bool = False  # B is in an NPU's NZ format, which only the vendor's kernel reads


def in_fours(gemm: Gemm, *scales_k_major: bool) -> bool:
    """For `Memory.scales_in_fours`. K must be a number. A weight-only A has no scales."""
    sides = zip((gemm.a, gemm.b), scales_k_major, strict=True)
    are_together = all(k or x.grid.layout == "swizzled" or not x.recipe.span for x, k in sides)
    return gemm.span == 32 and gemm.k % 128 == 0 and are_together


@dataclass(frozen=True)
class Request:
    """All that decides which kernel a GEMM gets."""

    gemm: Gemm
    memory: Memory
    bias: torch.dtype | None = None
    scale_result: bool = False
    second_levels: tuple[bool, bool] = (False, False)  # of NVFP4
    epilogue: bool = False  # more work may be fused after it
    saves_pass: bool = False  # that work is light, and would otherwise be a kernel of its own
    of_experts: bool = False  # it is one of the two GEMMs of `fused_experts`
    gated: bool = False  # it has two weights, whose results the epilogue joins
    result_span: int = 0  # the epilogue quantises the result in blocks of this many columns

    @staticmethod
    def of(call: Call[torch.Tensor], gemm: Gemm, memory: Memory) -> "Request":
        return Request(
            gemm,
            memory,
            None if call.bias is None else call.bias.dtype,
            call.scale_result is not None and gemm.out_dtype in FP8_DTYPES,
            (len(call.scaling_a.tensors) == 2, len(call.scaling_b.tensors) == 2),
        )

    @property
    def cut(self) -> str | None:
        return self.gemm.groups.cut if self.gemm.groups else None

    @property
    def is_layer(self) -> bool:
        """Whether the kernel ends in an epilogue that needs whole tiles of whole sums."""
        return self.gated or bool(self.result_span)

    def covers_spans(self, n: int) -> bool:
        """Whether a tile so wide holds one block of the result, or whole pairs of MX's."""
        return n == 128 if self.result_span == 128 else not self.result_span or n % 64 == 0

    @property
    def may_unpack_input(self) -> bool:
        """Whether a pass may first unpack A alone."""
        return self._suits_passes and 2 * self.gemm.m * self.gemm.k <= _MOST_SCRATCH_BYTES

    @property
    def _suits_passes(self) -> bool:
        is_plain = not (self.gemm.groups or self.memory.a_computed or self.memory.long_offsets)
        return is_plain and self.gemm.b.dtype in FP8_DTYPES

    @property
    def may_unpack(self) -> bool:
        """Whether passes may first unpack the operands into 16 bits, with their block scales."""
        gemm = self.gemm
        if not self._suits_passes:
            return False
        weight_only = gemm.a.dtype not in FP8_DTYPES
        if gemm.span and gemm.a.dtype == torch.float16:  # it lacks the range of a scaled weight
            return False
        if gemm.span == 128 and not (weight_only or gemm.fast_accum):  # folding these rounds
            return False
        scratch = 2 * gemm.k * (gemm.n if weight_only else gemm.m + gemm.n)
        return gemm.m >= _FEWEST_UNPACKED_ROWS and scratch <= _MOST_SCRATCH_BYTES

    @property
    def prologue_rows(self) -> int:
        """The rows of A that the kernel computes for itself."""
        return self.memory.a_computed * (1 if self.gemm.m == 1 else DECODE_ROWS)


@dataclass(frozen=True)
class FusedWork:
    """The pointwise work that Inductor would fuse after a tile."""

    SIMPLE_OPS: ClassVar = frozenset(
        {"constant", "index_expr", "load", "output", "store", "to_dtype", "where"}
        | {"abs", "add", "maximum", "minimum", "mul", "neg", "relu", "square", "sub"}
        | {"eq", "ge", "gt", "le", "lt", "ne", "logical_and", "logical_not", "logical_or"}
        | {"bitwise_and", "bitwise_not", "bitwise_or"}
    )

    ops: Counter[str]
    tiles: list[torch.dtype]  # the full-size tensors that it loads and stores
    vectors: list[torch.dtype]  # the rows, columns and scalars that it loads
    along_rows: bool  # no access is a gather or transposed, and no index needs `//` or `%`
