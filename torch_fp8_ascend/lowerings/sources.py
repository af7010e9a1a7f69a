"""The inputs of a GEMM template."""

from dataclasses import dataclass

from torch._inductor import ir

from torch_fp8_ascend.lowerings.expressions import Expr


@dataclass
class Sources:
    """An expression is computed inside the kernel, from `leaves`, which are in memory."""

    a: ir.IRNode | Expr
    b: ir.IRNode
    # Those that are the same all along K. A computed A's may change with each block.
    scale_a: Expr | None
    scale_b: Expr | None
    leaves: dict[Expr, ir.IRNode]
    bias: ir.IRNode | None
    scale_result: ir.IRNode | None
    blocks_a: ir.IRNode | None = None
    blocks_b: ir.IRNode | None = None
