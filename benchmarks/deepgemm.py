"""DeepGEMM as a peer, wherever it imports. PyPI has it as sgl-deep-gemm."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.race import Function
from torch_fp8_ascend.scaling.sizes import cdiv, round_up

Tensor = torch.Tensor
E4M3 = torch.float8_e4m3fn
_TILE_ROWS = 128


def is_there() -> bool:
    return timing.accelerator().type == "cuda" and importlib.util.find_spec("deep_gemm") is not None


def gemm(a: Tensor, scale_a: Tensor, scale_b: Tensor) -> Function:
    """With A's scales already laid out as its kernel reads them, and N and K compiled in."""
    import deep_gemm

    m, blocks = scale_a.shape
    along_m = scale_a.new_empty(blocks, round_up(m, 4)).t()[:m].copy_(scale_a)

    def call(w: Tensor) -> Tensor:
        out = a.new_empty((m, len(w)), dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((a, along_m), (w, scale_b), out, compiled_dims="nk")
        return out

    return call


class Experts:
    """Its two grouped GEMMs, between compiled steps that touch only the rows that hold a token.

    The ids are sorted beforehand, and that is not timed. The contiguous layout pads each expert's
    rows to a tile. The masked one gives each expert the same room.
    """

    def __init__(self, weights: Sequence[Tensor], routings: Sequence[Any], masked: bool) -> None:
        self.weights, self.masked = weights, masked
        self.experts, self.hidden, inner = weights[2].shape
        self.plans = {id(routing): self._plan(routing[2]) for routing in routings}
        room = max(rows for rows, *_ in self.plans.values())
        zeros = weights[1].new_zeros
        self.data = [zeros((room, k), dtype=torch.uint8) for k in (self.hidden, inner)]
        self.scales = [zeros(room * k // 128) for k in (self.hidden, inner)]
        self.results = [zeros((room, n), dtype=torch.bfloat16) for n in (2 * inner, self.hidden)]
        steps: list[Any] = [_dispatch, _activate, _combine]
        self.steps = [torch.compile(x, dynamic=False) for x in steps]

    def _plan(self, ids: Tensor) -> tuple[int, Tensor, Tensor, list[Tensor]]:
        """The padded rows, DeepGEMM's layout of them, each pair's row, and its scales' places."""
        flat = ids.flatten().long().cpu()
        counts = torch.bincount(flat, minlength=self.experts)
        padded = (counts + _TILE_ROWS - 1) // _TILE_ROWS * _TILE_ROWS
        padded = padded.max().expand(self.experts) if self.masked else padded
        within = flat.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[flat]
        rows, row = int(padded.sum()), (padded.cumsum(0) - padded)[flat] + within
        places = []
        for blocks in (self.hidden // 128, self.weights[2].shape[2] // 128):
            height = int(padded[0]) if self.masked else rows
            first = flat * blocks * height + within if self.masked else row
            places.append((first[:, None] + torch.arange(blocks) * height).to(ids.device))
        layout = counts if self.masked else torch.repeat_interleave(padded)
        return rows, layout.int().to(ids.device), row.to(ids.device), places

    def __call__(self, routing: Sequence[Tensor]) -> Tensor:
        (x, router, _), (rows, layout, row, places) = routing, self.plans[id(routing)]
        self.steps[0](x, router.shape[1], self.data[0], self.scales[0], row, places[0])
        self._multiply(0, rows, layout, len(row))
        self.steps[1](self.results[0], self.data[1], self.scales[1], row, places[1])
        self._multiply(1, rows, layout, len(row))
        return self.steps[2](self.results[1], row, router)

    def _multiply(self, step: int, rows: int, layout: Tensor, pairs: int) -> None:
        import deep_gemm

        stack = (self.experts,) if self.masked else ()
        data, out = (x[step][:rows].unflatten(0, (*stack, -1)) for x in (self.data, self.results))
        blocks = data.shape[-1] // 128
        a = data.view(E4M3), self.scales[step][: rows * blocks].view(*stack, blocks, -1).mT
        b = tuple(self.weights[2 * step : 2 * step + 2])
        if self.masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, out, layout, cdiv(pairs, self.experts))
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, layout)


def _scatter(values: Tensor, data: Tensor, scales: Tensor, row: Tensor, places: Tensor) -> None:
    blocks = values.float().unflatten(-1, (-1, 128))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-30)
    data[row] = (blocks / scale).to(E4M3).flatten(-2).view(torch.uint8)
    scales[places] = scale.squeeze(-1)


def _dispatch(x: Tensor, top_k: int, *where: Tensor) -> None:
    _scatter(x.repeat_interleave(top_k, 0), *where)


def _activate(results: Tensor, *where: Tensor) -> None:
    gate, up = results[where[2]].chunk(2, -1)
    _scatter(F.silu(gate) * up, *where)


def _combine(results: Tensor, row: Tensor, router: Tensor) -> Tensor:
    return (results[row].unflatten(0, router.shape) * router[..., None]).sum(1).to(results.dtype)
