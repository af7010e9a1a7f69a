"""Draws small programs around the quantise pattern, as source text that a failure can show."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests import recipes
from tests.inputs import BF16, E4M3, FP32, randn, scale, to_device

# In all of these, {a} and {b} are (M, K) matrices.
PRODUCERS = (
    "rms_norm({a}, gain)",
    "rms_norm({a} + {b}, gain)",
    "{a} + {b}",
    "{a} * gain",
    "F.silu({a}) * {b}",
    "{a} - {b}.mean(-1, keepdim=True)",
    "{a} / ({b}.abs().amax(-1, keepdim=True) + 1)",
    "torch.tanh({a}.float()).to({a}.dtype)",
)
VIEWS = (
    "{a}.reshape(-1).view({a}.shape)",
    "{a}[None].squeeze(0)",
    "{a}.t().contiguous().t()",
    "{a}.clone()",
    "torch.cat([{b}, {a}], -1).chunk(2, -1)[1]",
)
READERS = (
    "{a} * 3",
    "{a} - 2 * {b}",
    "{a}.softmax(-1)",
    "{a}.abs().max()",
    "{a}.abs().amax(-1)",
    "{a}.abs().amax(0)",
    "{a}.square().sum(-1)",
    "{a}.t()",
    "{a}",
)
WRITES = (
    "{a}[rows] = 3",
    "{a}[rows] += gain",
    "{a}[:, :8] = {b}[:, 8:16] * 2",
    "{a}.t()[rows] = -2",
    "{a}.mul_(-2)",
    "negate_rows({a}, rows)",
)
JOINS = (
    "F.silu({a}) * {b}",
    "F.gelu({b}) * {a} + gain",
    "{a}.relu() * {b} + x",
    "({a} - 2 * {b})[None].tanh()[0]",
    "{a} * {b}.sum(-1, keepdim=True) / 16",
    "{a}.sigmoid() * {b}[:1]",
    "{a}.relu()",
    "torch.cat([silu_and_multiply({a}), y.chunk(2, -1)[0]], -1)",
    "torch.cat([torch.sub(*{a}.chunk(2, -1)[::-1]), y.chunk(2, -1)[0]], -1)",
)
FIRST_GATED_SEED = 10**6  # from here on, a program is a gated MLP


@torch.library.custom_op("drawn_graphs::negate_rows", mutates_args=["x"])
def negate_rows(x: torch.Tensor, rows: torch.Tensor) -> None:
    x[rows] = -x[rows]


def trained_linear(quantize, rowwise):
    """As in torchao, each of the three GEMMs quantises both operands along its own K."""

    def k_major(x):
        data, scales = quantize(x, rowwise)
        return data.contiguous(), scales

    def product(a, b):
        data, scales = k_major(b)
        return recipes.linear(k_major(a), data, scales.reshape(1, -1), out_dtype=a.dtype)

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return product(x, weight)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return product(grad, weight.t()), product(grad.t(), x.t())

    return Linear


@dataclass
class Program:
    """`has_casts` is false on a chip whose own ops refuse FP8, so that only ours can quantise."""

    seed: int
    has_casts: bool

    def __post_init__(self):
        self.rng = rng = random.Random(self.seed)
        self.trains, self.dynamic = rng.random() < 0.2, rng.random() < 0.3
        self.in_blocks = not self.trains and rng.random() < 0.15
        self.dtype = FP32 if self.trains or rng.random() < 0.75 else BF16
        self.k = 256 if self.in_blocks else rng.choice([32, 48])
        # Both sides of the decode limit, and a square, whose rows can be taken for columns.
        self.m = rng.choice([1, 4, 4, 16, 20, 20, 32])
        self.stacked = rng.random() < 0.25  # a product is quantised again
        if is_gated := self.seed >= FIRST_GATED_SEED:
            self.trains, self.stacked, self.in_blocks = False, True, rng.random() < 0.7
            self.k = 256 if self.in_blocks else 48
        self.lines, self.matrices, self.results = [], ["x", "y"], []
        self.names = vars(recipes) | {"F": F, "negate_rows": negate_rows}
        for _ in range(0 if is_gated else 1 + self.stacked):
            self._layer()
        if is_gated:
            self._gated_mlp()
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        self.source = "\n    ".join(["def program(x, y, gain, rows, w, w_scale):", *body])
        exec(self.source, self.names)
        self.function = self.names["program"]

    def __str__(self):
        return f"{self!r}, M={self.m}, K={self.k}, {self.dtype}, {self.dynamic=}\n{self.source}"

    def sizes(self):
        return [self.m, self.m + 3 if self.m > 16 else 5] if self.dynamic else [self.m]

    def arguments(self, m):
        """Rows differ in size, so a scale that is applied to the wrong one shows."""
        k = self.k
        x, y = ((randn(m, k) * scale(m, 1) * 3).to(self.dtype) for _ in range(2))
        w = randn(k, k) / 8 if self.trains else randn(k, k, dtype=E4M3)
        w_scale = scale(2, 2) / 8 if self.in_blocks else scale(1, k) / 4
        rows = to_device(torch.randperm(min(m, k))[:2])
        return x, y, randn(k, dtype=self.dtype), rows, w, w_scale

    def _assign(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def _fill(self, forms, a):
        return self.rng.choice(forms).format(a=a, b=self.rng.choice(self.matrices))

    def _layer(self):
        rng, source = self.rng, self.matrices[-1]
        if rng.random() < 0.3:
            source = self._assign(self._fill(PRODUCERS + VIEWS, source))
            self.matrices.append(source)
        expression = self._fill(PRODUCERS, source) if rng.random() < 0.8 else source
        inputs = [self._assign(expression) for _ in range(rng.choice([1, 2, 2]))]
        self.matrices += inputs
        spelling, products = self._spelling(), []
        for name in inputs * rng.choice([1, 1, 1, 3 - len(inputs)]):
            if rng.random() < 0.2:
                self._read(name)
            if rng.random() < 0.1:
                self._write(rng.choice(self.matrices))
            given = self._assign(self._fill(VIEWS, name)) if rng.random() < 0.2 else name
            products.append(self._linear(given, *spelling))
            spelling = self._spelling() if rng.random() < 0.25 else spelling
        if rng.random() < 0.6:
            self._write(rng.choice([*inputs * 4, *products, source]))
        if rng.random() < 0.6:
            self.results.append(self._assign(" + ".join([*inputs, source])))
        for name in rng.choices([*inputs, *products, source], k=rng.randrange(3)):
            self._read(name)
        total = self._assign(" + ".join([*products, *rng.choice([[], [source]])]))
        self.matrices.append(total)
        self.results.append(total)

    def _gated_mlp(self):
        """Other code may read or write the result of each step."""
        rng, spelling = self.rng, self._spelling()

        def disturbed(name):
            if rng.random() < 0.12:
                self._read(name)
            if rng.random() < 0.06:
                self._write(name)
            return self._assign(self._fill(VIEWS, name)) if rng.random() < 0.12 else name

        source, bias = (
            self._assign(self._fill((*PRODUCERS, "{a}"), "x")),
            rng.choice([None, "gain"]),
        )
        gate, up = (
            self._linear(disturbed(source), *spelling, (weight_scale, bias))
            for weight_scale in ("w_scale", "w_scale.flip(-1)")
        )
        hidden = self._assign(rng.choice(JOINS).format(a=disturbed(gate), b=disturbed(up)))
        for _ in range(rng.choice([1, 1, 2])):
            self.results.append(self._linear(disturbed(hidden), *self._spelling()))

    def _spelling(self):
        if self.in_blocks:
            known = recipes.BLOCK_SPELLINGS if self.has_casts else [recipes.our_block_op]
            return self.rng.choice(known).__name__, None
        known = [recipes.our_op, *recipes.SPELLINGS * self.has_casts]
        if self.dtype != FP32 or self.stacked:  # one step of E5M2 is over their tolerance
            known = [x for x in known if x is not recipes.max_with_indices]
        return self.rng.choice(known).__name__, self.rng.random() < 0.7

    def _linear(self, x, spelling, rowwise, given=None):
        rng = self.rng
        if self.trains:
            name = f"{spelling}_{'rowwise' if rowwise else 'tensorwise'}"
            self.names[name] = trained_linear(self.names[spelling], rowwise)
            return self._assign(f"{name}.apply({x}, w)")
        batched = f"{x}[None]" if rng.random() < 0.2 else x
        pair = self._assign(f"{spelling}({batched}{'' if self.in_blocks else f', {rowwise}'})")
        linear, bias = "block_linear" if self.in_blocks else "linear", rng.choice([None, "gain"])
        weight_scale, bias = given or ("w_scale", bias)
        product = self._assign(
            f"{linear}({pair}, w, {weight_scale}, {bias}, x.dtype).view(x.shape)"
        )
        if rng.random() < 0.1:
            self.lines.append(f"torch.atleast_1d({pair}[1])[:1] = 7")
        if rng.random() < 0.3:
            self.results.append(rng.choice([f"{pair}[0]", f"{pair}[1]", f"{pair}[1] * 2"]))
        return product

    def _read(self, name):
        self.results.append(self._assign(self._fill(READERS, name)))

    def _write(self, name):
        if not self.trains:  # autograd refuses a write to a tensor that it has saved
            self.lines.append(self._fill(WRITES, name))
