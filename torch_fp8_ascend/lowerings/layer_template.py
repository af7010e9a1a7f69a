"""A GEMM template whose epilogue is ours: it may join two weights' results, and quantise them."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch._inductor import ir
from torch._inductor.utils import triton_type

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.lowerings import buffers, epilogues
from torch_fp8_ascend.lowerings.emit import Block, Emitter
from torch_fp8_ascend.lowerings.expressions import Expr
from torch_fp8_ascend.lowerings.gemm_template import Extension, Sources, product
from torch_fp8_ascend.lowerings.outputs import Outputs
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.recipes import Recipe

_OF_A_WEIGHT = "b", "scale_b", "blocks_b", "bias"
_HEADER = "def epilogue(acc, acc2, scale_result, out, out2, stride_out, m0, n0, M, N):\n"


@dataclass(frozen=True)
class Tail:
    """What follows the GEMM, over an (M, width) matrix."""

    outputs: Sequence[Expr]
    accumulators: Mapping[Expr, int]  # the leaves that are a result: 0 or 1, by its weight
    width: Any
    span: int


def render_layer(
    choice: Choice,
    gemm: Gemm,
    sources: Sources,
    second: Sources | None,
    tail: Tail,
    leaves: Mapping[Expr, ir.IRNode],
) -> list[ir.TensorBox]:
    """A gated layer with no `second` has the two weights in one."""
    config, sizes = choice.path.config, (buffers.as_sympy(gemm.m), buffers.as_sympy(tail.width))
    outputs = Outputs(tail.outputs, *sizes, tail.span, choice.work.device, emulated=False)
    names = {leaf: f"tail{number}" for number, leaf in enumerate(leaves)}
    more = Extension({names[leaf]: x for leaf, x in leaves.items()}, outputs.written)
    more.epilogue = _epilogue(choice, gemm, tail, names, outputs)
    if second:
        sources = _with_second_weight(sources, second, config, more)
    elif choice.work.request.gated:
        more.arguments = _second_half(gemm, sources, config)
    main = product(choice, gemm, sources, config, outputs.layout, more).output_node()
    epilogues.limit(main, choice, tiles=[])
    return outputs.results(main)


def _with_second_weight(
    sources: Sources, second: Sources, config: GemmConfig, more: Extension
) -> Sources:
    """The kernel has one set of strides for both."""
    changes = {}
    for name in (name for name in _OF_A_WEIGHT if getattr(sources, name) is not None):
        pair = [getattr(sources, name), getattr(second, name)]
        if name in ("b", "blocks_b"):
            pair = buffers.alike(pair[0], pair[1], name != "b" or config.b_k_major)
        changes[name], more.inputs[f"{name}2"] = pair
    return replace(sources, **changes)


def _second_half(gemm: Gemm, sources: Sources, config: GemmConfig) -> dict[str, str]:
    """Where each tensor of the second weight starts."""
    recipe = gemm.b.recipe
    steps = {
        "b": "N * stride_b" if config.b_k_major else "N",
        "scale_b": "N" if recipe is Recipe.ROWWISE else "0",
        "blocks_b": f"N // {128 if recipe is Recipe.BLOCK_128X128 else 1} * row_stride_b",
        "bias": "N",
    }
    return {
        f"{x}2": f"{x} + {step}" for x, step in steps.items() if getattr(sources, x) is not None
    }


def _epilogue(
    choice: Choice, gemm: Gemm, tail: Tail, names: Mapping[Expr, str], outputs: Outputs
) -> str:
    tile = choice.path.config.tile
    span = tail.span if tail.span < tile.n else 0
    block = Block("t_rows", "M", str(tile.m), str(tile.n), span=span, length="N", after_gemm=True)
    emit = Emitter(choice.work.target, names, block, "t")
    # It sees the rounded results, as an op would after the eager kernel.
    rounded = f".to({triton_type(gemm.out_dtype)}).to(tl.float32)"
    emit.loads = {x: ("acc", "acc2")[index] + rounded for x, index in tail.accumulators.items()}
    emit.line(f"t_rows = (m0 + tl.arange(0, {tile.m})[:, None]).to(INDEX_DTYPE)")
    emit.enter_block("n0")
    outputs.store_block(emit, "n0")
    return _HEADER + textwrap.indent(emit.take(), "    ")
