"""Reads a chain of graph nodes into expressions. A node that it cannot read becomes a leaf."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend.lowerings.emit import POINTWISE
from torch_fp8_ascend.lowerings.expressions import SPAN, Axes, Expr, rounded, walk
from torch_fp8_ascend.lowerings.fusion.axes import Labels, Matrix, Unreadable, union
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, FP8_MAX, WIDE_DTYPES

aten = torch.ops.aten
FP32 = torch.float32

RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.alias)
_SYNONYMS = {"convert_element_type": "convert", "clamp_min": "maximum", "clamp_max": "minimum"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_REDUCTIONS = {
    aten.amax: "row_amax",
    aten.max: "row_amax",
    aten.sum: "row_sum",
    aten.mean: "row_mean",
}
_LONGEST_CHAIN = 64


def packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


class Reader:
    """Equal computations get the same Expr, however many nodes spell them."""

    def __init__(self, matrix: Matrix, device: torch.device, cuts: Collection[Node]) -> None:
        self.matrix, self.device, self.cuts = matrix, device, cuts
        self.read_as: dict[tuple[Node, Labels], Expr] = {}
        self._interned: dict[Any, Expr] = {}
        self._depth = 0

    def read(self, node: Node, labels: Labels) -> Expr:
        if (node, labels) not in self.read_as:
            self._depth += 1
            try:
                expr = self._read_op(node, labels)
            except Unreadable:
                expr = self._make("leaf", (), node.meta["val"].dtype, union(labels), (node, labels))
            finally:
                self._depth -= 1
            self.read_as[node, labels] = expr
        return self.read_as[node, labels]

    def interior(
        self, roots: Iterable[Node], exprs: Iterable[Expr]
    ) -> dict[Node, tuple[Labels, Expr]]:
        """The nodes between the roots and the leaves of their expressions."""
        live = set(walk(exprs))
        leaves = {expr.value[0] for expr in live if expr.op == "leaf"}
        read = {node: (labels, x) for (node, labels), x in self.read_as.items() if x in live}
        reached, pending = set(), list(roots)
        while pending:
            node = pending.pop()
            if node not in reached and node not in leaves:
                reached.add(node)
                pending.extend(x for x in node.all_input_nodes if x in read or _is_tuple(x))
        return {node: found for node, found in read.items() if node in reached}

    def _make(self, op: str, args: Any, dtype: torch.dtype, axes: Axes, value: Any = None) -> Expr:
        key = op, tuple(args), dtype, axes, value if op == "leaf" else repr(value)
        return self._interned.setdefault(key, Expr(op, tuple(args), dtype, axes, value))

    def _apply(self, op: str, dtype: torch.dtype, *args: Expr | float) -> Expr:
        exprs = [x if isinstance(x, Expr) else self._constant(x, dtype) for x in args]
        return self._make(op, exprs, dtype, union([x.axes for x in exprs]))

    def _constant(self, number: float, dtype: torch.dtype) -> Expr:
        held = torch.float64 if dtype == torch.float64 else FP32
        return self._make("constant", (), held, Axes.NONE, float(number))

    def _read_op(self, node: Any, labels: Labels) -> Expr:
        if node.op != "call_function" or node in self.cuts or self._depth > _LONGEST_CHAIN:
            raise Unreadable
        op, source = packet(node), next(iter(node.args), node)
        if op in RESHAPES and node.target is not aten.view.dtype:
            return self.read(source, self.matrix.reshaped_from(_value(source).shape, labels))
        if op is aten.permute:
            return self.read(source, self.matrix.permuted_from(node.args[1], labels))
        if op is aten.clone:
            return self.read(source, labels)
        if op is operator.getitem:
            return self._read_item(node, labels)
        dtype = _value(node).dtype
        # float64 must never reach an NPU; float64.py has removed what it could.
        extra = () if self.device.type == "npu" else (torch.float64,)
        known = dtype in (*WIDE_DTYPES, *FP8_DTYPES, torch.bool, *extra)
        if not known or _value(node).device != self.device:
            raise Unreadable
        if op is torch.ops.fp8_ascend.cast:
            scale = self.read(node.args[1], (Axes.NONE,) * _value(node.args[1]).dim())
            quotient = self._apply("div", FP32, self.read(source, labels), scale)
            return self._apply("convert", dtype, quotient)
        if op in (aten.full, aten.scalar_tensor) and dtype in (*WIDE_DTYPES, torch.float64):
            return self._constant(rounded(_number(node.args[-1]), dtype), dtype)
        if op in _REDUCTIONS and node.target is not aten.max.other:
            return self._read_reduction(node, labels, dtype)
        return self._read_pointwise(node, labels, dtype)

    def _read_item(self, node: Any, labels: Labels) -> Expr:
        parent, index = node.args
        if parent.target is aten.max.dim and index == 0:
            return self._read_reduction(parent, labels, _value(node).dtype)
        if parent.target is not torch.ops.fp8_ascend.quantize.default:
            raise Unreadable
        x, recipe, dtype = parent.args
        shape = _value(x).shape
        in_blocks = recipe == "1x128" and self.matrix.blocked
        one_block = recipe == "1x128" and shape and statically_known_true(shape[-1] <= SPAN)
        last = Axes.K if not index else Axes.BLOCKS if in_blocks else Axes.NONE
        if not (in_blocks or one_block or recipe in ("tensorwise", "rowwise")):
            raise Unreadable
        if not shape or union(labels[:-1]) & Axes.K or labels[-1] != last:
            raise Unreadable
        matrix = self.read(x, self.matrix.checked(shape, [*[Axes.ROWS] * (len(shape) - 1), Axes.K]))
        amax = self._block_amax(matrix) if in_blocks else self._amax(matrix, recipe == "tensorwise")
        scale = self._make("scale_for", [amax], FP32, amax.axes, FP8_MAX[dtype])
        if index:
            return scale
        return self._apply("convert", dtype, self._apply("div", FP32, matrix, scale))

    def _read_reduction(self, node: Any, labels: Labels, dtype: torch.dtype) -> Expr:
        source, op = node.args[0], _REDUCTIONS[packet(node)]
        in_blocks = Axes.BLOCKS in union(labels)
        dims = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        dims = [dims] if isinstance(dims, int) else dims
        source_labels = self.matrix.reduced_from(_value(source), dims, labels)
        over_rows = Axes.ROWS in source_labels and Axes.ROWS not in labels
        operand = self.read(source, source_labels)
        if dtype not in WIDE_DTYPES or operand.dtype not in WIDE_DTYPES:
            raise Unreadable
        if op != "row_amax":
            if over_rows or in_blocks:
                raise Unreadable
            return self._make(op, [operand], dtype, union(labels))
        magnitude = operand
        while magnitude.op == "convert":
            magnitude = magnitude.args[0]
        if magnitude.op != "abs":
            raise Unreadable
        return self._block_amax(operand) if in_blocks else self._amax(operand, over_rows)

    def _block_amax(self, operand: Expr) -> Expr:
        if Axes.K not in operand.axes:
            raise Unreadable
        return self._make("block_amax", [operand], operand.dtype, operand.axes & ~Axes.LANES)

    def _amax(self, operand: Expr, over_rows: bool) -> Expr:
        per_row = self._make("row_amax", [operand], operand.dtype, operand.axes & Axes.ROWS)
        if over_rows and per_row.axes:
            return self._make("amax", [per_row], operand.dtype, Axes.NONE)
        return per_row

    def _read_pointwise(self, node: Node, labels: Labels, dtype: torch.dtype) -> Expr:
        name = getattr(packet(node), "__name__", "")
        name = _SYNONYMS.get(name, name)
        known = name in POINTWISE or name in ("reciprocal", "relu", "pow", "sigmoid")
        if (
            not known
            or getattr(node.target, "namespace", "") not in ("aten", "prims")
            or node.kwargs
        ):
            raise Unreadable
        given = node.args[:1] if name == "convert" else node.args
        args = [self._argument(arg, labels) for arg in given]
        tensors = [arg for arg in args if isinstance(arg, Expr)]
        floats = tensors[1:] if name == "where" else tensors
        if any(not x.dtype.is_floating_point or x.dtype in FP8_DTYPES for x in floats):
            raise Unreadable
        if name == "convert":
            if dtype == torch.bool or (args[0].dtype == torch.float64 and dtype != FP32):
                raise Unreadable
            return args[0] if args[0].dtype == dtype else self._apply(name, dtype, *args)
        if name in _COMPARISONS:
            common = floats[0].dtype
            if any(x.dtype != common for x in floats):
                raise Unreadable
            sides = [
                x if isinstance(x, Expr) else self._constant(rounded(x, common), common)
                for x in args
            ]
            return self._apply(name, torch.bool, *sides)
        args = [self._promoted(arg, name, position, dtype) for position, arg in enumerate(args)]
        return self._arithmetic(name, dtype, args)

    def _arithmetic(self, name: str, dtype: torch.dtype, args: list[Any]) -> Expr:
        if name == "reciprocal":
            return self._apply("div", dtype, 1.0, *args)
        if name == "sigmoid" and dtype != torch.float64:
            decay = self._apply("exp", FP32, self._apply("neg", FP32, *args))
            return self._apply("div", dtype, 1.0, self._apply("add", FP32, decay, 1.0))
        if name == "relu":
            return self._apply("maximum", dtype, *args, 0.0)
        if name == "pow":
            if args[1] == 2:
                return self._apply("mul", dtype, args[0], args[0])
            if args[0] != 2:
                raise Unreadable
            return self._apply("exp2", dtype, args[1])
        if name == "div" and not isinstance(args[1], Expr) and self.device.type == "cuda":
            if args[1] == 0:
                raise Unreadable
            # CUDA divides by a Python number through its reciprocal, eagerly and in Inductor.
            held = torch.float64 if dtype == torch.float64 else FP32
            return self._apply("mul", dtype, args[0], 1 / rounded(args[1], held))
        fp32_only = dtype == torch.float64 and name in ("sqrt", "sigmoid")
        if fp32_only or POINTWISE[name].count("{") != len(args):
            raise Unreadable
        return self._apply(name, dtype, *args)

    def _argument(self, arg: Any, labels: Labels) -> Any:
        if not isinstance(arg, Node):
            return _number(arg)
        if _value(arg).device != self.device:
            raise Unreadable
        return self.read(arg, self.matrix.broadcast_from(_value(arg).shape, labels))

    def _promoted(self, arg: Any, name: str, position: int, dtype: torch.dtype) -> Any:
        """Eager converts operands to the result's dtype, which narrows a wider 0-D tensor."""
        if not isinstance(arg, Expr) or arg.dtype in (dtype, torch.bool):
            return arg
        if dtype == FP32 and arg.dtype in WIDE_DTYPES:
            return arg  # already held in fp32
        # Off CUDA, such a factor or divisor keeps its fp32 precision.
        is_factor = name in ("mul", "div") and position == 1
        if is_factor and arg.dtype == FP32 and dtype.itemsize == 2 and self.device.type != "cuda":
            return arg
        return self._apply("convert", dtype, arg)


def _value(node: Any) -> torch.Tensor:
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor):
        raise Unreadable
    return value


def _is_tuple(node: Node) -> bool:
    return node.target in (aten.max.dim, torch.ops.fp8_ascend.quantize.default)


def _number(arg: Any) -> float:
    if isinstance(arg, bool) or not isinstance(arg, (int, float)):
        raise Unreadable
    return arg
