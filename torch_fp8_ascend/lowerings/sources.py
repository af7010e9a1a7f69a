"""The inputs of a GEMM template."""

from dataclasses import dataclass

from torch._inductor import ir

from torch_fp8_ascend.lowerings.expressions import Expr


@dataclass
class Sources:
    """An expression is computed inside the kernel, from `leaves`, which are in memory."""

    a: ir.IRNode | Expr
    b: ir.IRNode
    scale_a: Expr
    scale_b: Expr
    leaves: dict[Expr, ir.IRNode]
    bias: ir.IRNode | None
    scale_result: ir.IRNode | None
