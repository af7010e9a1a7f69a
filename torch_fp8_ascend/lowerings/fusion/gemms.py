"""Moves work into a GEMM: the arithmetic on its scales, and at decode sizes all of A's chain."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true

from torch_fp8_ascend.backends.request import DECODE_ROWS
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.lowerings import routing
from torch_fp8_ascend.lowerings.expressions import (
    REDUCTIONS,
    ROW_REDUCTIONS,
    SPAN,
    Axes,
    find,
    walk,
)
from torch_fp8_ascend.lowerings.fusion import chains, rewriting
from torch_fp8_ascend.lowerings.fusion.axes import Matrix
from torch_fp8_ascend.lowerings.fusion.chains import Chain, Root
from torch_fp8_ascend.lowerings.gemm_template import Sources
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.scaled_mm import lower_gemm
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import holds

# Loaded matrices and reductions. Each takes a block of UB beside the GEMM's own.
_MAX_INLINE_BLOCKS = 5


@dataclass(eq=False)
class Site:
    """A GEMM node that could become a template."""

    node: Node
    gemm: Gemm
    target: Target
    quantized: set[str] = field(default_factory=set)  # the operands that a kernel of ours writes

    @property
    def call(self) -> Call[Node]:
        return BINDERS[self.node.target](*self.node.args, **self.node.kwargs)  # type: ignore[index]

    def choose(self, inline: bool) -> Choice:
        work = routing.traced_work(self.node, self.gemm, self.target, inline, self.quantized)
        return routing.choose(work)

    def has_chain(self, name: str) -> bool:
        """Whether we can read how this operand is quantised."""
        return getattr(self.gemm, name).recipe is not Recipe.BLOCK_128X128

    def side(self, name: str) -> tuple[Matrix, Root, Root]:
        """An operand's sizes, and its data and scale as the roots of a chain."""
        call, gemm = self.call, self.gemm
        rows, operand, data, scaling = (
            (gemm.m, gemm.a, call.a, call.scaling_a)
            if name == "a"
            else (gemm.n, gemm.b, call.b, call.scaling_b)
        )
        blocked = bool(gemm.span) and not statically_known_true(gemm.k <= SPAN)
        matrix, (scale,) = Matrix(rows, gemm.k, blocked), scaling.tensors
        labels = (Axes.ROWS, Axes.K) if operand.k_dim == 1 else (Axes.K, Axes.ROWS)
        scale_shape = scale.meta["val"].shape
        scale_labels = [Axes.ROWS] * len(scale_shape)
        if blocked:
            scale_labels[0 if operand.grid.transposed else 1] = Axes.BLOCKS
        return (
            matrix,
            (data, matrix.checked(data.meta["val"].shape, labels)),
            (scale, matrix.checked(scale_shape, scale_labels)),
        )


def inline_chain(site: Site, decode_gemms: Container[Node], cuts: set[Node]) -> Chain | None:
    """A's chain, if this GEMM should compute it for itself. Other decode GEMMs may share it.

    All share `cuts`, or each would read a residual stream back through the layers before.
    """

    def to_cut(chain: Chain) -> list[Node]:
        shared = set(chain.used_outside(besides=decode_gemms.__contains__))
        return [
            node
            for node, (_, expr) in chain.interior.items()
            if expr.dtype.itemsize > 1
            and (node in shared or _ends_an_epilogue(node, chain))
            and not find([expr], *REDUCTIONS)
        ]

    if not site.has_chain("a") or statically_known_true(site.gemm.m > DECODE_ROWS):
        return None
    matrix, *roots = site.side("a")
    chain = chains.read_chain(matrix, roots, to_cut, cuts)
    if not chain.is_cast() or chain.used_outside(besides=decode_gemms.__contains__):
        return None
    blocks = len(chain.sources) + len(find(chain.roots, *ROW_REDUCTIONS, "block_amax"))
    k: Any = site.gemm.k
    length = k if isinstance(k, int) else k.node.hint or 0
    work = length * sum(Axes.K in expr.axes for expr in walk(chain.roots))
    is_cheap = blocks <= _MAX_INLINE_BLOCKS and work <= site.target.inline_quantize_limit
    pays = is_cheap and chain.launches_for_leaves() <= 1 and _is_decode(site.gemm.m)
    return chain if pays and site.choose(inline=True).path.config else None


def _is_decode(m: Any) -> bool:
    """A dynamic M gains one guard, unless that could contradict a range that the user declared."""
    fits = m <= DECODE_ROWS
    return statically_known_true(fits) or (not has_declared_ranges() and holds(fits))


def has_declared_ranges() -> bool:
    """Whether the graph being compiled has a size marked dynamic with a minimum or maximum."""
    context = torch._guards.TracingContext.try_get()
    shape_env = context.fake_mode.shape_env if context and context.fake_mode else None
    return any(
        isinstance(declared, StrictMinMaxConstraint)
        for tracked in getattr(shape_env, "tracked_fakes", None) or ()
        for declared in getattr(tracked.symbolic_context, "constraint_sizes", ())
    )


def _ends_an_epilogue(node: Node, chain: Chain) -> bool:
    """An activation is cheaper once, in the GEMM before, than in every program of this one."""
    takes_magnitude = any(
        chain.interior[user][1].op == "abs" for user in node.users if user in chain.interior
    )
    return takes_magnitude and chain.interior[node][1].op != "leaf" and chains.follows_gemm(node)


def scale_chain(site: Site, side: str) -> Chain:
    """The pointwise work that only this scale needs. At the least, the scale itself as a leaf."""
    matrix, _, root = site.side(side)

    def to_cut(chain: Chain) -> list[Node]:
        reductions = [node for node, (_, x) in chain.interior.items() if x.op in REDUCTIONS]
        return [*chain.used_outside(besides=chains.is_gemm), *reductions]

    chain = chains.read_chain(matrix, [root], to_cut)
    if chain.is_loadable() and chain.launches_for_leaves() == 0 and not chain.has(*REDUCTIONS):
        return chain
    return chains.read_chain(matrix, [root], lambda chain: [root[0]])


def fuse(site: Site, choice: Choice, inline: Chain | None) -> None:
    """Replace the GEMM by a node that takes the leaves of its chains."""
    node, gemm, call = site.node, site.gemm, site.call
    # Block scales are read from memory, unless they come from the chain.
    side_a = inline or (None if gemm.span else scale_chain(site, "a"))
    side_b = None if gemm.span else scale_chain(site, "b")
    leaves, op = [leaf for side in (side_a, side_b) if side for leaf in side.leaves], node.target

    def fused_scaled_mm(a: Any, b: Any, *tensors: Any) -> Any:
        sources = Sources(
            inline.roots[0] if inline else a,
            b,
            side_a.roots[-1] if side_a else None,
            side_b.roots[-1] if side_b else None,
            rewriting.load_leaves(leaves, tensors[4:], gemm.k),
            *tensors[:4],
        )
        return lower_gemm(op, gemm, choice, sources)

    blocks_a = None if side_a else call.scaling_a.tensors[0]
    blocks_b = None if side_b else call.scaling_b.tensors[0]
    args = None if inline else call.a, call.b, call.bias, call.scale_result, blocks_a, blocks_b
    fused = rewriting.insert_lowering(
        node, fused_scaled_mm, [*args, *(leaf.value[0] for leaf in leaves)], node.meta["val"]
    )
    # Inductor names a kernel after its `original_aten`.
    fused.meta.update(fp8_ascend_gemm=True, original_aten=op)
    rewriting.replace(node, fused)
    if inline:
        joined = "amax, scale and cast" if inline.has(*REDUCTIONS) else "a cast with a given scale"
        record.note(op, gemm.recipe, "fusion", f"{joined} joined the GEMM")
