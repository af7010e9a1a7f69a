"""A GEMM's tensors in the form that every path reads."""

from dataclasses import dataclass

import torch


@dataclass
class Tensors:
    """`data` is (rows, K), or a stack of those. A stack's scales have its first dimension too."""

    data: torch.Tensor
    scale: torch.Tensor | None  # the same all along K; contiguous
    blocks: torch.Tensor | None  # changing along K; rows first, and as bytes unless fp32


@dataclass
class Inputs:
    """Everything that a GEMM reads. The last three are contiguous."""

    a: Tensors
    b: Tensors
    bias: torch.Tensor | None
    scale_result: torch.Tensor | None
    offs: torch.Tensor | None
