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
from torch_fp8_ascend.lowerings.expressions import ROW_REDUCTIONS, Axes, Expr, find, walk
from torch_fp8_ascend.scaling.formats import FP8_MAX

_KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", **COMPARISONS}
_BUILT_IN = ("abs", "ceil", "erf", "exp2", "floor", "log2", "rsqrt")
POINTWISE = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"tl.{name}({{0}})" for name in _BUILT_IN},
    **{name: f"libdevice.{name}({{0}})" for name in ("exp", "tanh")},
    **{name: f"tl.{name}({{0}}, {{1}}, {_KEEP_NAN})" for name in ("maximum", "minimum")},
    "convert": "{0}",
    # Division rounds correctly, as eager's does: an error of one ulp can change an FP8 code.
    "div": "tl.div_rn({0}, {1})",
    "neg": "{0} * -1.0",
    "sqrt": "tl.sqrt_rn({0})",
    "where": "tl.where({0}, {1}, {2})",
}


@dataclass(frozen=True)
class Block:
    """Source text for the block being computed."""

    rows: str  # the row numbers, as a 2-D tensor
    row_count: str
    height: str
    width: str  # along K
    whole_row: bool = False
    span: int = 0  # of a block of scales, if it is wider than one
    emulated: bool = False
    length: str = "K"  # of a row
    after_gemm: bool = False  # its values come from the matrix unit


def library(target: Target) -> list[Any]:
    """The Triton functions that emitted source may call."""
    from torch_fp8_ascend.kernels import codecs  # imports Triton
    from torch_fp8_ascend.kernels.quantize import formula

    narrow = codecs.saturate, codecs.encode, codecs.decode_e4m3, codecs.decode_e5m2
    scales: Any = formula.magnitude_bits, formula.largest_partial, formula.scale_for
    scales += formula.largest_magnitude, formula.mx_scale_by_bits, formula.mx_scale_by_floats
    return [*narrow, *scales, *map(target.division, get_args(Divisor))]


class Emitter:
    """Collects lines. A value lives only in the loop that computed it."""

    def __init__(
        self, target: Target, inputs: Mapping[Expr, str], block: Block, prefix: str
    ) -> None:
        self.target, self.inputs, self.block = target, inputs, block
        self.known: dict[Expr, str] = {}
        self.loads: dict[Expr, str] = {}  # source text for leaves that lie in another way
        self._names = (f"{prefix}{number}" for number in itertools.count())
        self._lines: list[str] = []
        self._depth = 0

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
        outer = dict(self.known)
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.known = outer

    @contextlib.contextmanager
    def over_k(self) -> Iterator[None]:
        """Within this, `k` and `inside` describe one block along K."""
        if self.block.whole_row:
            self.enter_block("0")
            yield
        else:
            with self.loop(f"for k0 in range(0, K, {self.block.width}):"):
                self.enter_block("k0")
                yield

    def enter_block(self, start: str) -> None:
        self.line(f"k = {start} + tl.arange(0, {self.block.width})[None, :]")
        rows, count = self.block.rows, self.block.row_count
        self.line(f"inside = ({rows} < {count}) & (k < {self.block.length})")

    def value(self, expr: Expr) -> str:
        """A name for the expression. Floats narrower than fp32 are held in fp32, except FP8."""
        if expr not in self.known:
            self.known[expr] = self.assign(self._source(expr))
        return self.known[expr]

    def saturated(self, source: str, dtype: torch.dtype) -> str:
        return f"saturate({source}, LIMIT={FP8_MAX[dtype]})"

    def to_fp8(self, saturated: str, dtype: torch.dtype) -> str:
        if self.block.emulated:
            return f"encode({saturated}, LIMIT={FP8_MAX[dtype]})"
        return f"{saturated}.to({triton_type(dtype)})"

    def assign(self, source: str) -> str:
        name = next(self._names)
        self.line(f"{name} = {source}")
        return name

    def _source(self, expr: Expr) -> str:
        if expr.op == "constant":
            return f'tl.full([], float("{expr.value!r}"), {triton_type(expr.dtype)})'
        if expr.op == "leaf":
            return self.loads.get(expr) or self._load(expr)
        if expr.op in ROW_REDUCTIONS:
            return self._reduce(expr)
        if expr.op == "amax":  # the block holds every row, and rows past the end gave 0
            return _largest(f"magnitude_bits({self.value(expr.args[0])})", 0)
        if expr.op == "scale_for":
            return f"scale_for({self.value(expr.args[0])}, LIMIT={expr.value})"
        if expr.op in ("mx_code", "mx_factor"):
            return self._mx_scale(expr)
        if expr.op == "convert" and expr.dtype in FP8_MAX:
            expr = replace(expr, args=(_unclamped(expr.args[0], FP8_MAX[expr.dtype]),))
        args = [self.value(arg) for arg in expr.args]
        if expr.op == "block_amax":
            return self._block_amax(f"tl.where(k < {self.block.length}, {args[0]}, 0.0)")
        per_span = any(arg.axes & Axes.K == Axes.BLOCKS for arg in expr.args)
        if not (per_span and Axes.K in expr.axes and self.block.span):
            return self._pointwise(expr, args)
        for i, arg in enumerate(expr.args):
            if Axes.K in arg.axes:
                args[i] = self._in_spans(args[i])
            elif find([arg], "leaf"):  # arithmetic on constants alone gives a scalar
                args[i] += "[:, :, None]"
        shape = f"[{self.block.height}, {self.block.width}]"
        return f"tl.reshape({self._pointwise(expr, args)}, {shape})"

    def _block_amax(self, source: str) -> str:
        many = self.block.span
        if self.block.after_gemm:
            found = f"largest_magnitude({self._in_spans(source) if many else source})"
            return found if many else f"{found}[:, None]"
        bits = f"magnitude_bits({source})"
        return _largest(self._in_spans(bits), 2) if many else _largest(bits, 1)

    def _mx_scale(self, expr: Expr) -> str:
        amax, code, factor = self.value(expr.args[0]), next(self._names), next(self._names)
        call = f"floats({amax}" if self.block.after_gemm else f"bits(magnitude_bits({amax})"
        self.line(f"{code}, {factor} = mx_scale_by_{call}, LIMIT={expr.value})")
        return code if expr.op == "mx_code" else factor

    def _in_spans(self, source: str) -> str:
        height, width, span = self.block.height, self.block.width, self.block.span
        whole = f"tl.broadcast_to({source}, [{height}, {width}])"
        return f"tl.reshape({whole}, [{height}, {width} // {span}, {span}])"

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
            Axes.K: ("k", f"k < {self.block.length}"),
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
            total = self.assign(f"tl.zeros({shape}, {'tl.int32' if is_max else 'tl.float32'})")
        with self.over_k():
            term = f"tl.where(inside, {self.value(operand)}, 0.0)"
            term = f"magnitude_bits({term})" if is_max else term
            if self.block.whole_row:
                total = term
            else:
                grown = f"tl.maximum({total}, {term})" if is_max else f"{total} + {term}"
                self.line(f"{total} = {grown}")
        if is_max:
            return _largest(total, 1)
        total = f"tl.sum({total}, 1, keep_dims=True)"
        if expr.op == "row_mean":
            total = f"tl.div_rn({total}, K.to(tl.float32))"
        return _rounded(total, expr.dtype)


def _largest(bits: str, axis: int) -> str:
    """The float with the largest bits, as a 2-D block."""
    return f"tl.max({bits}, {axis}, keep_dims={axis < 2}).to(tl.float32, bitcast=True)"


def _unclamped(expr: Expr, limit: float) -> Expr:
    """The cast saturates, which makes a clamp to its range or a wider one needless."""
    while expr.op in ("minimum", "maximum"):
        inner, bound = expr.args
        sign = 1 if expr.op == "minimum" else -1
        if bound.op != "constant" or not sign * bound.value >= limit or inner.dtype != expr.dtype:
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
