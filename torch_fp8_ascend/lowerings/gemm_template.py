"""The GEMM as an Inductor template: the eager kernel, with Inductor's store as its epilogue."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.select_algorithm import SymbolicGridFn, autotune_select_algorithm
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V

from torch_fp8_ascend.backends.target import VectorUnit
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.lowerings import epilogues
from torch_fp8_ascend.lowerings.emit import Block, Emitter, library
from torch_fp8_ascend.lowerings.expressions import Expr
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.template import Size, generate, store_output
from torch_fp8_ascend.scaling.describe import Gemm

# It sees the rounded result, as an op would after the eager kernel.
_EPILOGUE = """
def epilogue(acc, acc2, scale_result, out, out2, stride_out, m0, n0, M, N, BLOCK_M, BLOCK_N, LIMIT):
    if scale_result is not None:
        acc = acc * tl.load(scale_result)
    if LIMIT is not None:
        acc = saturate(acc, LIMIT)
    result = acc.to({dtype}).to(tl.float32)
    idx_m = (m0 + tl.arange(0, BLOCK_M))[:, None].to(INDEX_DTYPE)
    idx_n = (n0 + tl.arange(0, BLOCK_N))[None, :].to(INDEX_DTYPE)
    mask = (idx_m < M) & (idx_n < N)
    if {is_partial}:
        idx_m += tl.program_id(1) * M
    {store}
"""


@dataclass
class Sources:
    """A template's inputs. An expression is computed inside the kernel, from `leaves`."""

    a: ir.IRNode | Expr
    b: ir.IRNode
    # Those that are the same all along K. A computed A's may change with each block.
    scale_a: ir.IRNode | Expr | None
    scale_b: ir.IRNode | Expr | None
    leaves: dict[Expr, ir.IRNode]
    bias: ir.IRNode | None
    scale_result: ir.IRNode | None
    blocks_a: ir.IRNode | None = None
    blocks_b: ir.IRNode | None = None
    offs: ir.IRNode | None = None


@dataclass
class Extension:
    """What a fused layer adds to the kernel."""

    inputs: dict[str, ir.IRNode] = field(default_factory=dict)
    written: dict[str, ir.IRNode] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)  # more of the scheduler's, as text
    epilogue: str = ""


@SymbolicGridFn
def _grid(
    rows: int, n: int, meta: dict[str, int], *, cdiv: Size, min: Size, max: Size
) -> tuple[int, int, int]:
    across = cdiv(n, meta["BLOCK_N"])
    if meta["BALANCED"]:  # as in Tile.most_programs
        across = max(across, cdiv(2 * n + 1, meta["BLOCK_N"]) - 1)
    tiles = cdiv(rows, meta["SPLIT_K"] * meta["BLOCK_M"]) * across
    return min(meta["MAX_PROGRAMS"], tiles), meta["SPLIT_K"], 1


@SymbolicGridFn
def _full_grid(m: int, n: int, meta: dict[str, int]) -> tuple[int, int, int]:
    """Only the device knows how many tiles the groups have."""
    return meta["MAX_PROGRAMS"], 1, 1


@SymbolicGridFn
def _column_grid(m: int, n: int, meta: dict[str, int], *, cdiv: Size) -> tuple[int, int, int]:
    return cdiv(n, meta["BLOCK_N"]), 1, 1


def render_gemm(
    choice: Choice, gemm: Gemm, sources: Sources, configs: Sequence[GemmConfig], layout: ir.Layout
) -> ir.TensorBox:
    """The GEMM's output. Given several configs, Inductor times them and keeps the fastest."""
    if configs[0].split_k > 1:
        return _split_k(choice, gemm, sources, configs[0], layout)
    choices = [product(choice, gemm, sources, config, layout) for config in configs]
    if len(choices) == 1:
        return choices[0].output_node()
    selected = autotune_select_algorithm(
        "fp8_ascend_gemm",
        choices,
        list(choices[0].input_nodes),
        layout,
        return_multi_template=False,
    )
    return selected[0] if isinstance(selected, tuple) else selected  # torch 2.11 gives no tuple


def product(
    choice: Choice,
    gemm: Gemm,
    sources: Sources,
    config: GemmConfig,
    layout: ir.Layout,
    more: Extension | None = None,
) -> Any:
    """One of Inductor's choices."""
    from torch_fp8_ascend.lowerings.inlining import inline  # imports Triton

    builder, tile = choice.work.target.builder(gemm, config), config.tile
    names = {leaf: f"in{number}" for number, leaf in enumerate(sources.leaves)}
    inputs = {name: x for name, x in vars(sources).items() if isinstance(x, ir.IRNode)}
    more = more or Extension()
    inputs |= more.inputs
    arguments = {name: name for name in ("M", "N", "K", *inputs)}
    arguments |= {name: repr(value) for name, value in builder.constants().items()}
    head = [
        f"M = tl.cast({{{{size(None, 0)}}}} // {config.split_k}, tl.int32)",
        "N = tl.cast({{size(None, 1)}}, tl.int32)",
        f'K = tl.cast({{{{size("b", {1 + bool(gemm.groups)})}}}}, tl.int32)',
    ]
    for name, stride in _strides(gemm, config, inputs, builder.packing).items():
        head.append(f"{name} = tl.cast({stride}, INDEX_DTYPE)")
        arguments[name] = name
    for name, text in (_for_groups(inputs) if gemm.groups else more.arguments).items():
        head.append(f"{name} = {text}")
        arguments[name] = name
    head += builder.template_head(arguments)
    lines, arguments = builder.template_arguments(arguments)
    computed: dict[str, Any] = {}
    if isinstance(sources.a, Expr):
        lines.append(_compute_a(choice, sources, names, computed))
    elif isinstance(sources.scale_a, Expr):
        computed["SCALE_A"] = _scale(choice, sources.scale_a, names, "a")
    if isinstance(sources.scale_b, Expr):
        computed["SCALE_B"] = _scale(choice, sources.scale_b, names, "b")
    # The driver asks only whether these exist: the parts find their own inputs.
    exist = {"SCALE_A": "scale_a", "SCALE_B": "scale_b", "BLOCK_SCALE_A": "blocks_a"}
    arguments |= {name: "True" for slot, name in exist.items() if slot in computed}
    epilogue = more.epilogue or _epilogue(layout, is_partial=config.split_k > 1)
    parts = builder.parts(EPILOGUE=epilogue, **computed)
    return generate(
        *("gemm", _full_grid if gemm.groups else _grid, choice, config, sources.b.get_size()[-1]),
        inputs | {names[leaf]: tensor for leaf, tensor in sources.leaves.items()} | more.written,
        "\n".join([*lines, inline(builder.scheduler(), arguments, parts)]),
        [builder.scheduler(), *library(choice.work.target)],
        parts,
        head=head,
        layout=layout,
        mutated_inputs=list(more.written.values()) or None,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        SPLIT_K=config.split_k,
        BALANCED=tile.balanced,
        BLOCK_K=tile.k,
    )


def _split_k(
    choice: Choice, gemm: Gemm, sources: Sources, config: GemmConfig, layout: ir.Layout
) -> ir.TensorBox:
    from torch_fp8_ascend.kernels.gemm.dense import split_k_reduce_kernel as kernel
    from torch_fp8_ascend.lowerings.inlining import inline

    (m, n), bare = layout.size, dataclasses.replace(sources, bias=None, scale_result=None)
    stacked = ir.FixedLayout(layout.device, torch.float32, [config.split_k * m, n])
    partials = product(choice, gemm, bare, config, stacked).output_node()
    epilogues.limit(partials, choice, tiles=[])
    given = {"bias": sources.bias, "scale_result": sources.scale_result}
    inputs = {"partials": ir.ExternKernel.realize_input(partials)}
    inputs |= {name: x for name, x in given.items() if x is not None}
    constants = choice.work.target.builder(gemm, config).reduction_constants()
    arguments = {x: x for x in ("M", "N", *inputs)} | {k: repr(v) for k, v in constants.items()}
    parts = {"EPILOGUE": _epilogue(layout, is_partial=False)}
    head = [f"{size} = tl.cast({{{{size(None, {i})}}}}, tl.int32)" for i, size in enumerate("MN")]
    body, functions = [*head, inline(kernel, arguments, parts)], library(choice.work.target)
    return generate(
        *("split_k_reduce", _column_grid, choice, config, 1, inputs, "\n".join(body)),
        *([kernel, *functions], parts),
        layout=layout,
        BLOCK_N=constants["BLOCK_N"],
    ).output_node()


def _strides(
    gemm: Gemm, config: GemmConfig, inputs: Mapping[str, ir.IRNode], packing: int
) -> dict[str, str]:
    strides = {}
    for side, operand, k_major in (
        ("a", gemm.a, config.a_k_major),
        ("b", gemm.b, config.b_k_major),
    ):
        first = int(side == "b" and gemm.groups is not None)
        if side in inputs:
            strides[f"stride_{side}"] = f'{{{{stride("{side}", {first + (not k_major)})}}}}'
        if f"blocks_{side}" in inputs:
            found = [f'{{{{stride("blocks_{side}", {first + x})}}}}' for x in range(2)]
            if operand.grid.layout == "swizzled":
                found = [f"tl.cdiv(K, {4 * gemm.span // packing}).to(INDEX_DTYPE) * 512", "512"]
            strides[f"row_stride_{side}"], strides[f"k_stride_{side}"] = found
    return strides


def _for_groups(inputs: Mapping[str, ir.IRNode]) -> dict[str, str]:
    """Offsets divide A's rows, and B is a stack. Inductor's store needs no address."""
    equal, n = V.graph.sizevars.statically_known_equals, inputs["b"].get_size()[1]
    unused = "out", "step_out", "step_a", "step_scale_a", "step_blocks_a", "step_blocks_b"
    found = dict.fromkeys(unused, "0")
    for name in {"b", "blocks_b"} & inputs.keys():
        found[f"step_{name}"] = f'{{{{stride("{name}", 0)}}}}'
    for name in "scale_b", "bias":  # one element, one row for all, or a row for each group
        count = inputs[name].get_numel() if name in inputs else 1
        found[f"step_{name}"] = "0" if equal(count, 1) or equal(count, n) else "N"
    found = {name: f"tl.cast({text}, INDEX_DTYPE)" for name, text in sorted(found.items())}
    return found | {"groups": 'tl.cast({{size("b", 0)}}, tl.int32)'}


def _epilogue(layout: ir.Layout, is_partial: bool) -> str:
    store = store_output("'idx_m', 'idx_n'", "result", "mask", "BLOCK_M, BLOCK_N")
    return _EPILOGUE.format(dtype=triton_type(layout.dtype), is_partial=is_partial, store=store)


def _part(parameters: str, body: str, result: str) -> str:
    return f"def part({parameters}):\n" + textwrap.indent(f"{body}\nreturn {result}", "    ")


def _scale(choice: Choice, scale: Expr, names: Mapping[Expr, str], side: str) -> str:
    count, axis = ("M", "[:, None]") if side == "a" else ("N", "[None, :]")
    emit = Emitter(choice.work.target, names, Block(f"{side}_rows", count, "ROWS", ""), side)
    emit.line(f"{side}_rows = (row0 + tl.arange(0, ROWS)){axis}")
    result = emit.value(scale)
    return _part("scale, row0, count, ROWS", emit.take(), result)


def _compute_a(
    choice: Choice, sources: Any, names: Mapping[Expr, str], parts: dict[str, Any]
) -> str:
    """Adds the parts that quantise A, and gives the lines that reduce its rows beforehand."""
    from torch_fp8_ascend.kernels.codecs import decoder, unchanged

    target, request, emulated = choice.work.target, choice.work.request, choice.path.config.emulated
    rows, dtype = request.prologue_rows, sources.a.dtype
    width = _scan_width(sympy.sympify(sources.b.get_size()[1]), rows, target.vector)
    block = Block("a_rows", "M", str(rows), str(width), emulated=emulated)
    emit = Emitter(target, names, block, "a")
    emit.line(f"a_rows = tl.arange(0, {rows})[:, None].to(INDEX_DTYPE)")
    emit.prepare(sources.a, sources.scale_a)
    reductions = emit.take()
    is_native = choice.path.config.multiply == "dot_scaled"  # then a step has many blocks
    emit.block = dataclasses.replace(block, width="COLUMNS", span=32 * is_native)
    emit.enter_block("k0")
    scale = emit.value(sources.scale_a)
    # Past K, a padding zero could have become NaN. A lone row is quantised once, then repeated.
    values = emit.saturated(f"tl.where(k < K, {emit.value(sources.a.args[0])}, 0.0)", dtype)
    if emulated:
        values = f"{decoder(dtype, emulated).fn.__name__}({emit.to_fp8(values, dtype)})"
    values = f"tl.broadcast_to({values}, (ROWS, COLUMNS))"
    parameters = "operand, step, row0, k0, count, k_stop, ROWS, COLUMNS"
    parts["LOAD_A"] = _part(
        parameters, emit.take(), values if emulated else emit.to_fp8(values, dtype)
    )
    parts["DECODE_A"] = unchanged
    parts["BLOCK_SCALE_A" if request.gemm.span else "SCALE_A"] = _part("ROWS", "", scale)
    if is_native:
        codes = f"tl.broadcast_to({scale}, (ROWS, COLUMNS // 32))"
        parts["CODES_A"] = _part(parameters, "", codes)
    return reductions


def _scan_width(k: sympy.Expr, rows: int, unit: VectorUnit) -> int:
    """The stretch of K that each step of A's reductions takes."""
    widest = unit.scan_block // rows
    if not k.is_number:
        return widest
    if rows == 1 and unit.lone_row_needs_loop:
        return min(widest, next_power_of_2(max(int(k), 2)) // 2)
    return min(widest, next_power_of_2(max(int(k), 32)))
