"""Writes expressions as Triton source, for the body of a template."""

import contextlib
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch._inductor.utils import triton_type

from torch_fp8_ascend.backends.target import Divisor, Target
from torch_fp8_ascend.lowerings.expressions import ROW_REDUCTIONS, SPAN, Axes, Expr, find, walk
from torch_fp8_ascend.scaling.formats import FP8_MAX

_KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"
# Division rounds correctly, as eager's does: an error of one ulp can change an FP8 code.
POINTWISE = {
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "ceil": "tl.ceil({0})",
    "convert": "{0}",
    "div": "tl.div_rn({0}, {1})",
    "eq": "{0} == {1}",
    "erf": "tl.erf({0})",
    "exp": "libdevice.exp({0})",
    "exp2": "tl.exp2({0})",
    "floor": "tl.floor({0})",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "log2": "tl.log2({0})",
    "lt": "{0} < {1}",
    "maximum": f"tl.maximum({{0}}, {{1}}, {_KEEP_NAN})",
    "minimum": f"tl.minimum({{0}}, {{1}}, {_KEEP_NAN})",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "{0} * -1.0",
    "rsqrt": "tl.rsqrt({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "sub": "{0} - {1}",
    "tanh": "libdevice.tanh({0})",
    "where": "tl.where({0}, {1}, {2})",
}


@dataclass(frozen=True)
class Block:
    """Source text for the block being computed. The template defines `K`."""

    rows: str  # the row numbers, as a 2-D tensor
    row_count: str
    height: str
    width: str  # along K
    whole_row: bool = False
    many_spans: bool = False  # it is wider than a block of scales
    emulated: bool = False


def library(target: Target) -> list[Any]:
    """The Triton functions that emitted source may call."""
    from torch_fp8_ascend.kernels import codecs  # imports Triton
    from torch_fp8_ascend.kernels.quantize import formula

    narrow = codecs.saturate, codecs.encode, codecs.decode_e4m3, codecs.decode_e5m2
    scales = formula.magnitude_bits, formula.largest_partial, formula.scale_for
    return [*narrow, *scales, *map(target.division, get_args(Divisor))]


class Emitter:
    """Collects lines. A value lives only in the loop that computed it."""

    def __init__(
        self, target: Target, inputs: Mapping[Expr, str], block: Block, prefix: str
    ) -> None:
        self.target, self.inputs, self.block = target, inputs, block
        self.known: dict[Expr, str] = {}
        self._names = (f"{prefix}{number}" for number in itertools.count())
        self._lines: list[str] = []
        self._depth = 0
        self._has_k = False

    def take(self) -> str:
        """The source written since the last call."""
        lines, self._lines = self._lines, []
        return "\n".join(lines)

    def line(self, text: str) -> None:
        self._lines.append(textwrap.indent(text, "    " * self._depth))

    def prepare(self, *roots: Expr) -> None:
        """Compute all that does not vary along K, so that a loop over K need not."""
        for expr in walk(roots):
            if not expr.axes & Axes.K:
                self.value(expr)

    @contextlib.contextmanager
    def loop(self, header: str) -> Iterator[None]:
        outer = dict(self.known), self._has_k
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.known, self._has_k = outer

    @contextlib.contextmanager
    def over_k(self) -> Iterator[None]:
        """Within this, `k` and `inside` describe one block along K."""
        if self.block.whole_row:
            if not self._has_k:
                self.enter_block("0")
            self._has_k = True
            yield
        else:
            with self.loop(f"for k0 in range(0, K, {self.block.width}):"):
                self.enter_block("k0")
                yield

    def enter_block(self, start: str) -> None:
        self.line(f"k = {start} + tl.arange(0, {self.block.width})[None, :]")
        self.line(f"inside = ({self.block.rows} < {self.block.row_count}) & (k < K)")

    def value(self, expr: Expr) -> str:
        """A name for the expression. Floats narrower than fp32 are held in fp32, except FP8."""
        if expr not in self.known:
            self.known[expr] = self._assign(self._source(expr))
        return self.known[expr]

    def saturated(self, source: str, dtype: torch.dtype) -> str:
        return f"saturate({source}, LIMIT={FP8_MAX[dtype]})"

    def to_fp8(self, saturated: str, dtype: torch.dtype) -> str:
        if self.block.emulated:
            return f"encode({saturated}, LIMIT={FP8_MAX[dtype]})"
        return f"{saturated}.to({triton_type(dtype)})"

    def _assign(self, source: str) -> str:
        name = next(self._names)
        self.line(f"{name} = {source}")
        return name

    def _source(self, expr: Expr) -> str:
        if expr.op == "constant":
            held = torch.float64 if expr.dtype == torch.float64 else torch.float32
            return f'tl.full([], float("{expr.value!r}"), {triton_type(held)})'
        if expr.op == "leaf":
            return self._load(expr)
        if expr.op in ROW_REDUCTIONS:
            return self._reduce(expr)
        if expr.op == "amax":  # the block holds every row, and rows past the end gave 0
            bits = f"magnitude_bits({self.value(expr.args[0])})"
            return f"tl.max({bits}, 0, keep_dims=True).to(tl.float32, bitcast=True)"
        if expr.op == "scale_for":
            return f"scale_for({self.value(expr.args[0])}, LIMIT={expr.value})"
        if expr.op == "convert" and expr.dtype in FP8_MAX:
            expr = replace(expr, args=(_unclamped(expr.args[0], FP8_MAX[expr.dtype]),))
        args = [self.value(arg) for arg in expr.args]
        if expr.op == "block_amax":
            bits = f"magnitude_bits(tl.where(k < K, {args[0]}, 0.0))"
            if self.block.many_spans:
                return f"tl.max({self._in_spans(bits)}, 2).to(tl.float32, bitcast=True)"
            return f"tl.max({bits}, 1, keep_dims=True).to(tl.float32, bitcast=True)"
        per_span = any(arg.axes & Axes.K == Axes.BLOCKS for arg in expr.args)
        if not (per_span and Axes.K in expr.axes and self.block.many_spans):
            return self._pointwise(expr, args)
        for i, arg in enumerate(expr.args):
            if Axes.K in arg.axes:
                args[i] = self._in_spans(args[i])
            elif find([arg], "leaf"):  # arithmetic on constants alone gives a scalar
                args[i] += "[:, :, None]"
        shape = f"[{self.block.height}, {self.block.width}]"
        return f"tl.reshape({self._pointwise(expr, args)}, {shape})"

    def _in_spans(self, source: str) -> str:
        height, width = self.block.height, self.block.width
        whole = f"tl.broadcast_to({source}, [{height}, {width}])"
        return f"tl.reshape({whole}, [{height}, {width} // {SPAN}, {SPAN}])"

    def _pointwise(self, expr: Expr, args: Sequence[str]) -> str:
        if expr.dtype == torch.float64 and expr.op == "div":
            return "{} / {}".format(*args)  # div_rn takes fp32 only, and this rounds correctly
        source = POINTWISE[expr.op].format(*args)
        if expr.op == "div" and Axes.K in expr.axes:
            divide = self.target.division(_divisor(expr.args[1]))
            source = f"{divide.fn.__name__}({args[0]}, {args[1]})"
        if expr.dtype in FP8_MAX:
            return self.to_fp8(self.saturated(source, expr.dtype), expr.dtype)
        is_held_as_is = expr.dtype in (torch.bool, torch.float32, torch.float64)
        if expr.op in ("abs", "neg") or (is_held_as_is and expr.op != "convert"):
            return source
        return _rounded(source, expr.dtype)

    def _load(self, leaf: Expr) -> str:
        name, rows, count = self.inputs[leaf], self.block.rows, self.block.row_count
        address, mask = {
            Axes.BOTH: (f'{rows} * {{{{stride("{name}", 0)}}}} + k', "inside"),
            Axes.K: ("k", "k < K"),
            Axes.ROWS: (rows, f"{rows} < {count}"),
            # As a block: Ascend's scalar unit lacks most of the arithmetic.
            Axes.NONE: ("tl.arange(0, 1)[None, :]", None),
        }[leaf.axes]
        masking = f", {mask}, 0.0" if mask else ""
        return f"tl.load({name} + {address}{masking}).to(tl.float32)"

    def _reduce(self, expr: Expr) -> str:
        (operand,) = expr.args
        is_max = expr.op == "row_amax"
        self.prepare(operand)
        if not self.block.whole_row:
            shape = f"({self.block.height}, {self.block.width})"
            total = self._assign(f"tl.zeros({shape}, {'tl.int32' if is_max else 'tl.float32'})")
        with self.over_k():
            term = f"tl.where(inside, {self.value(operand)}, 0.0)"
            term = f"magnitude_bits({term})" if is_max else term
            if self.block.whole_row:
                total = term
            else:
                self.line(
                    f"{total} = "
                    + (f"tl.maximum({total}, {term})" if is_max else f"{total} + {term}")
                )
        if is_max:
            return f"tl.max({total}, 1, keep_dims=True).to(tl.float32, bitcast=True)"
        total = f"tl.sum({total}, 1, keep_dims=True)"
        if expr.op == "row_mean":
            total = f"tl.div_rn({total}, K.to(tl.float32))"
        return _rounded(total, expr.dtype)


def _unclamped(expr: Expr, limit: float) -> Expr:
    """The cast saturates, which makes a clamp to its range or a wider one needless."""
    while expr.op in ("minimum", "maximum"):
        inner, bound = expr.args
        sign = 1 if expr.op == "minimum" else -1
        if not (
            bound.op == "constant" and sign * bound.value >= limit and inner.dtype == expr.dtype
        ):
            break
        expr = inner
    return expr


def _divisor(divisor: Expr) -> Divisor:
    if Axes.K not in divisor.axes:
        return "scale"
    terms = {x.op: x.value for x in divisor.args}
    is_large = divisor.op == "add" and "exp" in terms and terms.get("constant", 0) >= 1
    return "large" if is_large else "any"


def _rounded(source: str, dtype: torch.dtype) -> str:
    widen = ".to(tl.float32)" if dtype in (torch.float16, torch.bfloat16) else ""
    return f"({source}).to({triton_type(dtype)}){widen}"
