"""Moves work into a GEMM: the arithmetic on its scales, and at decode sizes all of A's chain."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true

from torch_fp8_ascend.backends.request import DECODE_ROWS
from torch_fp8_ascend.lowerings.expressions import (
    REDUCTIONS,
    ROW_REDUCTIONS,
    Axes,
    find,
    walk,
)
from torch_fp8_ascend.lowerings.fusion import chains, rewriting
from torch_fp8_ascend.lowerings.fusion.chains import Chain
from torch_fp8_ascend.lowerings.fusion.sites import Site
from torch_fp8_ascend.lowerings.gemm_template import Sources
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.scaled_mm import lower_gemm
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.sizes import holds

# Loaded matrices and reductions. Each takes a block of UB beside the GEMM's own.
_MAX_INLINE_BLOCKS = 5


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

    if (
        site.gemm.groups
        or not site.has_chain("a")
        or statically_known_true(site.gemm.m > DECODE_ROWS)
    ):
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


def sources_of(site: Site, inline: Chain | None) -> tuple[list[Any], Callable[..., Sources]]:
    """The nodes that the template reads, and what makes its sources of their lowered values."""
    gemm, call = site.gemm, site.call
    # Scales that the kernel must find by a block, a group or a weight are read from memory.
    in_memory = gemm.span or gemm.groups
    side_a = inline or (None if in_memory else scale_chain(site, "a"))
    side_b = None if in_memory or site.layer else scale_chain(site, "b")
    leaves = [leaf for side in (side_a, side_b) if side for leaf in side.leaves]

    def make(a: Any, b: Any, of_a: Any, of_b: Any, *rest: Any) -> Sources:
        (bias, result, offs), given = rest[:3], (of_a, of_b)
        scales, blocks = ((None, None), given) if gemm.span else (given, (None, None))
        return Sources(
            inline.roots[0] if inline else a,
            b,
            side_a.roots[-1] if side_a else scales[0],
            side_b.roots[-1] if side_b else scales[1],
            rewriting.load_leaves(leaves, rest[3:], gemm.k),
            *(bias, result, *blocks, offs),
        )

    of_a = None if side_a else call.scaling_a.tensors[0]
    of_b = None if side_b else call.scaling_b.tensors[0]
    nodes = [
        None if inline else call.a,
        call.b,
        of_a,
        of_b,
        call.bias,
        call.scale_result,
        call.offs,
    ]
    return nodes + [leaf.value[0] for leaf in leaves], make


def fuse(site: Site, choice: Choice, inline: Chain | None) -> None:
    """Replace the GEMM by a node that takes the leaves of its chains."""
    (inputs, make_sources), op, gemm = sources_of(site, inline), site.node.target, site.gemm

    def fused_scaled_mm(*tensors: Any) -> Any:
        return lower_gemm(op, gemm, choice, make_sources(*tensors))

    replace(site, site.node, fused_scaled_mm, inputs, inline)


def replace(
    site: Site, old: Node, lower: Callable[..., Any], inputs: list[Any], inline: Chain | None
) -> None:
    fused, op = rewriting.insert_lowering(old, lower, inputs, old.meta["val"]), site.node.target
    # Inductor names a kernel after its `original_aten`.
    fused.meta.update(fp8_ascend_gemm=True, original_aten=op)
    rewriting.replace(old, fused)
    if inline:
        joined = "amax, scale and cast" if inline.has(*REDUCTIONS) else "a cast with a given scale"
        record.note(op, site.gemm.recipe, "fusion", f"{joined} joined the GEMM")
