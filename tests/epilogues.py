"""Epilogues for the lowering tests and for `make ascend-check`. Each takes a GEMM's result."""

import types

import torch
import torch.nn.functional as F

from tests.inputs import BF16, E4M3, randn, scale


def operands(m, n):
    """What the epilogues read besides the result."""
    return types.SimpleNamespace(
        tiles=[randn(m, n) for _ in range(6)],
        halves=[randn(m, n, dtype=BF16) for _ in range(2)],
        column=scale(m, 1),
        row=scale(n),
        scalar=scale(1),
        mask=randn(m, n) > 0,
        wide=randn(m, 2 * n),
        transposed=randn(n, m),
        batches=scale(4, 1, n),
        indices=(scale(m, n) * n).long(),
    )


def causal(y, x):
    rows, columns = (torch.arange(size, device=y.device) for size in y.shape)
    return (y * 0.125).masked_fill(rows[:, None] < columns, -1e4)


def conditions(y, x):
    inside = torch.logical_and(y >= -1, y <= 1) | ((y > 2) & ~x.mask)
    odd = torch.logical_or(y == 0, torch.logical_not(y != 3))
    return torch.where(inside | odd | (y < -9), y, -y)


def functions(y, x):
    z = y.float().abs() + 1
    return z.log() + z.log1p() * z.sqrt() - z.rsqrt() + z.reciprocal() + z.square() * (-z).exp()


def chain(y, steps):
    for step in range(steps):
        y = torch.tanh(y + step)
    return y


FUSED = {
    "relu": lambda y, x: y.relu(),
    "silu": lambda y, x: F.silu(y),
    "erf and sigmoid": lambda y, x: y.float().erf() * y.float().sigmoid(),
    "functions": functions,
    "conditions": conditions,
    "causal mask": causal,
    "long chain": lambda y, x: chain(y.float(), 24),
    "outer product": lambda y, x: y * (x.column * x.row),
    "3-D residual": lambda y, x: (
        y.view(4, -1, y.shape[1]) * x.row + x.tiles[0].view(4, -1, y.shape[1])
    ),
    "slice of a wider tensor": lambda y, x: y + x.wide[:, : y.shape[1]],
    "requantise": lambda y, x: (y * x.scalar).clamp(-448, 448).to(E4M3),
    "two results": lambda y, x: (y, y.float().abs()),
    "as much as fits": lambda y, x: y * x.tiles[0] + x.tiles[1] * x.tiles[2] + x.halves[0],
}

# Too large for the 950's UB, or not something that its compiler takes inside a GEMM.
UNFUSED_ON_ASCEND = {
    "many tiles": lambda y, x: y + sum(tile * tile for tile in x.tiles),
    "endless chain": lambda y, x: chain(y.float(), 60),
    "sin": lambda y, x: y.float().sin(),
    "pow": lambda y, x: y.float().abs() ** 1.7,
    "per-batch gate": lambda y, x: y.view(4, -1, y.shape[1]) * x.batches,
    "transposed": lambda y, x: y + x.transposed.t(),
    "every other column": lambda y, x: y + x.wide[:, ::2],
    "gather": lambda y, x: y + x.row[x.indices],
}
