"""Reads a chain of graph nodes into expressions. A node that it cannot read becomes a leaf."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend.lowerings.emit import COMPARISONS, POINTWISE
from torch_fp8_ascend.lowerings.expressions import Axes, Expr, rounded, walk
from torch_fp8_ascend.lowerings.fusion.axes import Labels, Matrix, Unreadable, equal, require, union
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, FP8_MAX, WIDE_DTYPES

aten = torch.ops.aten
FP32, E8M0 = torch.float32, torch.float8_e8m0fnu

RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.alias)
_SYNONYMS = {"convert_element_type": "convert", "clamp_min": "maximum", "clamp_max": "minimum"}
_REDUCTIONS = (aten.amax, aten.max, aten.sum, aten.mean)
QUANTIZE = torch.ops.fp8_ascend.quantize.default
_TUPLES = (aten.max.dim, QUANTIZE)
_LONGEST = 64  # nodes on one path through a chain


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
                pending.extend(x for x in node.all_input_nodes if x in read or x.target in _TUPLES)
        return {node: found for node, found in read.items() if node in reached}

    def _make(self, op: str, args: Any, dtype: torch.dtype, axes: Axes, value: Any = None) -> Expr:
        key = op, tuple(args), dtype, axes, value if op == "leaf" else repr(value)
        return self._interned.setdefault(key, Expr(op, tuple(args), dtype, axes, value))

    def _apply(self, op: str, dtype: torch.dtype, *args: Expr | float) -> Expr:
        exprs = [x if isinstance(x, Expr) else self._constant(x, dtype) for x in args]
        return self._make(op, exprs, dtype, union([x.axes for x in exprs]))

    def _constant(self, number: float, dtype: torch.dtype, narrow: bool = False) -> Expr:
        held = torch.float64 if dtype == torch.float64 else FP32
        value = rounded(number, dtype) if narrow else float(number)
        return self._make("constant", (), held, Axes.NONE, value)

    def _read_op(self, node: Any, labels: Labels) -> Expr:
        require(node.op == "call_function" and node not in self.cuts and self._depth <= _LONGEST)
        op, source = packet(node), next(iter(node.args), node)
        squeezes = op is aten.select and equal(_value(source).shape[node.args[1]], 1)
        if squeezes or (op in RESHAPES and node.target is not aten.view.dtype):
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
        require(known and _value(node).device == self.device)
        if op is torch.ops.fp8_ascend.cast:
            scale = self.read(node.args[1], (Axes.NONE,) * _value(node.args[1]).dim())
            quotient = self._apply("div", FP32, self.read(source, labels), scale)
            return self._apply("convert", dtype, quotient)
        if op in (aten.full, aten.scalar_tensor) and dtype in (*WIDE_DTYPES, torch.float64):
            return self._constant(_number(node.args[-1]), dtype, narrow=True)
        if op in _REDUCTIONS and node.target is not aten.max.other:
            return self._read_reduction(node, labels, dtype)
        return self._read_pointwise(node, labels, dtype)

    def _read_item(self, node: Any, labels: Labels) -> Expr:
        parent, index = node.args
        if parent.target is aten.max.dim and index == 0:
            return self._read_reduction(parent, labels, _value(node).dtype)
        require(parent.target is QUANTIZE)
        x, recipe, dtype = parent.args
        shape = _value(x).shape
        if recipe == "1x32":
            return self._read_mx(x, dtype, index, labels)
        in_blocks = recipe == "1x128" and self.matrix.span == 128
        one_block = recipe == "1x128" and shape and statically_known_true(shape[-1] <= 128)
        last = Axes.K if not index else Axes.BLOCKS if in_blocks else Axes.NONE
        require(in_blocks or one_block or recipe in ("tensorwise", "rowwise"))
        require(shape and not union(labels[:-1]) & Axes.K and labels[-1] == last)
        matrix = self.read(x, self.matrix.of_rows(shape))
        amax = self._amax(matrix, in_blocks, over_rows=recipe == "tensorwise")
        scale = self._make("scale_for", [amax], FP32, amax.axes, FP8_MAX[dtype])
        if index:
            return scale
        return self._apply("convert", dtype, self._apply("div", FP32, matrix, scale))

    def _read_mx(self, x: Node, dtype: torch.dtype, index: int, labels: Labels) -> Expr:
        shape = _value(x).shape
        require(self.matrix.span == 32)
        of_x = self.matrix.of_rows(shape)
        require(labels == (self.matrix.of_mx_scale([*shape, 2]) if index else of_x))
        matrix = self.read(x, of_x)
        amax = self._amax(matrix, in_blocks=True, over_rows=False)
        if index:
            return self._make("mx_code", [amax], E8M0, amax.axes, FP8_MAX[dtype])
        factor = self._make("mx_factor", [amax], FP32, amax.axes, FP8_MAX[dtype])
        return self._apply("convert", dtype, self._apply("mul", FP32, matrix, factor))

    def _read_reduction(self, node: Any, labels: Labels, dtype: torch.dtype) -> Expr:
        source, op = node.args[0], packet(node)
        in_blocks = Axes.BLOCKS in union(labels)
        dims = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        dims = [dims] if isinstance(dims, int) else dims
        source_labels = self.matrix.reduced_from(_value(source), dims, labels)
        over_rows = Axes.ROWS in source_labels and Axes.ROWS not in labels
        operand = self.read(source, source_labels)
        require(dtype in WIDE_DTYPES and operand.dtype in WIDE_DTYPES)
        if op in (aten.sum, aten.mean):
            require(not over_rows and not in_blocks)
            return self._make(f"row_{op.__name__}", [operand], dtype, union(labels))
        magnitude = operand
        while magnitude.op == "convert":
            magnitude = magnitude.args[0]
        require(magnitude.op == "abs")
        return self._amax(operand, in_blocks, over_rows)

    def _amax(self, operand: Expr, in_blocks: bool, over_rows: bool) -> Expr:
        if in_blocks:
            require(Axes.K in operand.axes)
            return self._make("block_amax", [operand], operand.dtype, operand.axes & ~Axes.LANES)
        per_row = self._make("row_amax", [operand], operand.dtype, operand.axes & Axes.ROWS)
        if over_rows and per_row.axes:
            return self._make("amax", [per_row], operand.dtype, Axes.NONE)
        return per_row

    def _read_pointwise(self, node: Node, labels: Labels, dtype: torch.dtype) -> Expr:
        name = getattr(packet(node), "__name__", "")
        name = _SYNONYMS.get(name, name)
        known = name in POINTWISE or name in ("reciprocal", "relu", "pow", "sigmoid")
        is_stock = getattr(node.target, "namespace", "") in ("aten", "prims")
        require(known and is_stock and not node.kwargs)
        given = node.args[:1] if name == "convert" else node.args
        args = [self._argument(arg, labels) for arg in given]
        tensors = [arg for arg in args if isinstance(arg, Expr)]
        floats = tensors[1:] if name == "where" else tensors
        require(all(x.dtype.is_floating_point and x.dtype not in FP8_DTYPES for x in floats))
        if name == "convert":
            require(dtype != torch.bool and (args[0].dtype != torch.float64 or dtype == FP32))
            return args[0] if args[0].dtype == dtype else self._apply(name, dtype, *args)
        if name in COMPARISONS:
            common = floats[0].dtype
            require(all(x.dtype == common for x in floats))
            sides = [x if isinstance(x, Expr) else self._constant(x, common, True) for x in args]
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
            require(args[0] == 2)
            return self._apply("exp2", dtype, args[1])
        if name == "div" and not isinstance(args[1], Expr) and self.device.type == "cuda":
            require(args[1] != 0)
            # CUDA divides by a Python number through its reciprocal, eagerly and in Inductor.
            held = torch.float64 if dtype == torch.float64 else FP32
            return self._apply("mul", dtype, args[0], 1 / rounded(args[1], held))
        fp32_only = dtype == torch.float64 and name in ("sqrt", "sigmoid")
        require(not fp32_only and POINTWISE[name].count("{") == len(args))
        return self._apply(name, dtype, *args)

    def _argument(self, arg: Any, labels: Labels) -> Any:
        if not isinstance(arg, Node):
            return _number(arg)
        require(_value(arg).device == self.device)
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
    value: Any = node.meta.get("val") if isinstance(node, Node) else None
    require(isinstance(value, torch.Tensor))
    return value


def _number(arg: Any) -> float:
    require(isinstance(arg, (int, float)) and not isinstance(arg, bool))
    return arg
