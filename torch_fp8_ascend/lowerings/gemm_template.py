"""The GEMM as an Inductor template: the eager kernel's main loop around Inductor's store."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.select_algorithm import SymbolicGridFn, autotune_select_algorithm
from torch._inductor.utils import triton_type

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.operands import format_switches
from torch_fp8_ascend.lowerings import epilogues
from torch_fp8_ascend.lowerings.emit import Block, Emitter, to_fp8
from torch_fp8_ascend.lowerings.expressions import Expr
from torch_fp8_ascend.lowerings.sources import Sources
from torch_fp8_ascend.lowerings.template import build_template
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.targets.plan import prologue_rows
from torch_fp8_ascend.targets.target import VectorUnit

Size = Callable[..., int]


@SymbolicGridFn
def _grid(
    rows: int, n: int, meta: dict[str, int], *, cdiv: Size, min: Size, max: Size
) -> tuple[int, int, int]:
    across = cdiv(n, meta["BLOCK_N"])
    if meta["SPREAD"]:  # as in Tile.most
        across = max(across, cdiv(2 * n + 1, meta["BLOCK_N"]) - 1)
    tiles = cdiv(rows, meta["SPLITS"] * meta["BLOCK_M"]) * across
    return min(meta["MAX_PROGRAMS"], tiles), meta["SPLITS"], 1


@SymbolicGridFn
def _column_grid(m: int, n: int, meta: dict[str, int], *, cdiv: Size) -> tuple[int, int, int]:
    return cdiv(n, meta["BLOCK_N"]), 1, 1


def render_gemm(
    gemm: Gemm, sources: Sources, configs: Sequence[GemmConfig], layout: ir.Layout, unit: VectorUnit
) -> ir.TensorBox:
    """The GEMM's output. Given several configs, Inductor times them and keeps the fastest."""
    names = {leaf: f"in{number}" for number, leaf in enumerate(sources.leaves)}
    inputs: dict[str, object] = {"A": sources.a, "B": sources.b}
    inputs |= {"blocks_A": sources.blocks_a, "blocks_B": sources.blocks_b}
    inputs |= {names[leaf]: tensor for leaf, tensor in sources.leaves.items()}
    formats = format_switches(gemm) | {"SPAN": gemm.span}
    finish: dict[str, Any] = {"bias": sources.bias, "scale_result": sources.scale_result}
    (m, n), config = layout.size, configs[0]
    macros = _macros(
        sources, names, prologue_rows(m), unit, bool(gemm.span), config.multiply == "bytes"
    )
    if config.splits == 1:
        return _select("gemm", _grid, inputs | finish, macros, layout, configs, **formats)

    parts = ir.FixedLayout(layout.device, torch.float32, [config.splits * m, n])
    partials = _select("gemm", _grid, inputs, macros, parts, configs, **formats)
    epilogues.bound(partials, 0)
    inputs = {"partials": ir.ExternKernel.realize_input(partials), **finish}
    return _select("sum_splits", _column_grid, inputs, {}, layout, configs, PARTS=config.splits)


def _macros(
    sources: Sources,
    names: Mapping[Expr, str],
    rows: int,
    unit: VectorUnit,
    blocked: bool,
    as_bytes: bool,
) -> dict[str, str]:
    macros = {}
    if isinstance(sources.a, Expr):
        width = _scan_width(sympy.sympify(sources.b.get_size()[1]), rows, unit)
        block = Block(
            "rows", "M", str(rows), str(width), divide_by_fma=unit.divide_by_fma, as_bytes=as_bytes
        )
        side_a = Emitter(names, block, "a")
        side_a.line(f"rows = tl.arange(0, {rows})[:, None].to(INDEX_DTYPE)")
        assert sources.scale_a is not None
        side_a.prepare(sources.a, sources.scale_a)
        macros["a_rows"] = side_a.take()
        side_a.block = dataclasses.replace(block, width="BLOCK_K")
        side_a.enter_block("k0")
        scale_a = side_a.value(sources.scale_a)
        if blocked:
            side_a.line(f"scale_x = {scale_a}")
        factors = [] if blocked else [scale_a]
        # Past K, a padding zero could have become NaN. A lone row is quantised once, then repeated.
        values = f"tl.where(k < K, {side_a.value(sources.a.args[0])}, 0.0)"
        values = f"saturate({values}, {FP8_MAX[sources.a.dtype]})"
        if as_bytes:
            values = f"decode({to_fp8(values, sources.a.dtype, as_bytes)}, FORMAT_A)"
        values = f"tl.broadcast_to({values}, (BLOCK_M, BLOCK_K))"
        side_a.line(f"x = {values if as_bytes else to_fp8(values, sources.a.dtype, as_bytes)}")
        macros["a_block"] = side_a.take()
    else:
        side_a = Emitter(names, Block("m[:, None]", "M", "BLOCK_M", ""), "a")
        factors = [side_a.value(sources.scale_a)] if sources.scale_a else []
    side_b = Emitter(names, Block("n[None, :]", "N", "BLOCK_N", ""), "b")
    factors += [side_b.value(sources.scale_b)] if sources.scale_b else []
    return macros | {
        "load_scales": f"{side_a.take()}\n{side_b.take()}".strip(),
        "apply_scales": " * ".join(["acc = acc", *factors]),
    }


def _scan_width(k: sympy.Expr, rows: int, unit: VectorUnit) -> int:
    """The stretch of K that each step of A's reductions takes."""
    widest = unit.scan_block // rows
    if not k.is_number:
        return widest
    if rows == 1 and unit.lone_row_needs_loop:
        return min(widest, next_power_of_2(max(int(k), 2)) // 2)
    return min(widest, next_power_of_2(max(int(k), 32)))


def _stages(config: GemmConfig, inputs: Mapping[str, ir.IRNode]) -> int:
    """With one step along K, Triton pipelines the loop over tiles instead, epilogue and all.

    The tile's own depth would then overflow Hopper's shared memory.
    """
    step = max(tile.k for tile in (config.tile, config.tail) if tile)
    k = sympy.sympify(inputs["B"].get_size()[1] if "B" in inputs else 0)
    return 2 if k.is_number and k <= step else config.tile.num_stages


def _select(
    name: str,
    grid: Any,
    candidates: Mapping[str, object],
    macros: Mapping[str, str],
    layout: ir.Layout,
    configs: Sequence[GemmConfig],
    **more: object,
) -> ir.TensorBox:
    inputs = {key: node for key, node in candidates.items() if isinstance(node, ir.IRNode)}
    template = build_template(name, grid, {"inputs": list(inputs)}, macros)
    choices: list[Any] = []
    for config in configs:
        switches: dict[str, Any] = {
            key: f'"{value}"' if isinstance(value, str) else value  # pasted in as source text
            for key, value in (config.constexprs() | config.tail_constexprs() | more).items()
        }
        choice = template.generate(
            input_nodes=tuple(inputs.values()),
            layout=layout,
            num_stages=_stages(config, inputs),
            num_warps=config.tile.num_warps,
            SPLITS=config.splits,
            FLATTEN=config.tile.flatten,
            SPREAD=config.tile.spread,
            MAX_PROGRAMS=config.max_programs,
            OUT_DTYPE=triton_type(layout.dtype),
            SATURATE_AT=FP8_MAX.get(layout.dtype),
            **switches,
        )
        choices.append(choice)
    if len(choices) == 1:
        return choices[0].output_node()
    selected = autotune_select_algorithm(
        template.name, choices, list(inputs.values()), layout, return_multi_template=False
    )
    return selected[0] if isinstance(selected, tuple) else selected  # torch 2.11 gives no tuple
