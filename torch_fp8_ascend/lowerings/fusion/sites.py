"""A GEMM node that could become a template, and what the fusions have settled about it."""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.lowerings import routing
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.fusion.axes import Matrix
from torch_fp8_ascend.lowerings.fusion.chains import Root
from torch_fp8_ascend.lowerings.fusion.reader import QUANTIZE
from torch_fp8_ascend.lowerings.layer_template import Tail
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.recipes import Recipe


@dataclass
class Layer:
    """The work after a GEMM that will join it."""

    tail: Tail
    choice: Choice  # for an A that is in memory
    leaves: list[Expr]  # that the tail loads
    # It stands for the tail, and takes the GEMM, any second weight's tensors, and the leaves.
    node: Node
    shaped: Any  # gives the node's values, from the tail's outputs


@dataclass(eq=False)
class Site:
    node: Node
    gemm: Gemm
    target: Target
    quantized: set[str] = field(default_factory=set)  # the operands that a kernel of ours writes
    layer: Layer | None = None

    @property
    def call(self) -> Call[Node]:
        return BINDERS[self.node.target](*self.node.args, **self.node.kwargs)  # type: ignore[index]

    def choose(self, inline: bool) -> Choice:
        if self.layer is None:
            return routing.choose(self.work(inline))
        if not inline:
            return self.layer.choice
        planned, tail = self.layer.choice.work, self.layer.tail
        how = tail.width, planned.request.gated, tail.span, planned.result
        return routing.choose(routing.layer_work(self.work(inline), *how))

    def work(self, inline: bool = False) -> routing.CompiledGemm:
        return routing.traced_work(self.node, self.gemm, self.target, inline, self.quantized)

    def has_chain(self, name: str) -> bool:
        """Whether we can read how this operand is quantised."""
        recipe = getattr(self.gemm, name).recipe
        if name == "b" and self.gemm.groups:
            return False
        if recipe is Recipe.BLOCK_1X32:  # other spellings of MX work on integers
            scale: Any = self.call.scaling_a.tensors[0]
            is_ours = scale.target is operator.getitem and scale.args[0].target is QUANTIZE
            return name == "a" and is_ours and not self.gemm.a.grid.transposed
        return recipe is not Recipe.BLOCK_128X128

    def side(self, name: str) -> tuple[Matrix, Root, Root]:
        """An operand's sizes, and its data and scale as the roots of a chain."""
        call, gemm = self.call, self.gemm
        rows, operand, data, scaling = (
            (gemm.m, gemm.a, call.a, call.scaling_a)
            if name == "a"
            else (gemm.n, gemm.b, call.b, call.scaling_b)
        )
        span = 0 if gemm.span == 128 and statically_known_true(gemm.k <= 128) else gemm.span
        matrix, (scale,) = Matrix(rows, gemm.k, span), scaling.tensors
        labels = (Axes.ROWS, Axes.K) if operand.k_dim == 1 else (Axes.K, Axes.ROWS)
        scale_shape = scale.meta["val"].shape
        scale_labels = [Axes.ROWS] * len(scale_shape)
        if span:
            scale_labels[0 if operand.grid.transposed else 1] = Axes.BLOCKS
        return (
            matrix,
            (data, matrix.checked(data.meta["val"].shape, labels)),
            (
                scale,
                matrix.of_mx_scale(scale_shape)
                if span == 32
                else matrix.checked(scale_shape, scale_labels),
            ),
        )
