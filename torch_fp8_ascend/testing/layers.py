"""Whole layers in float64. Each rounding on the way turns a value's bound into a wider one."""

import math
from typing import Any

import numpy as np
import torch

from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import E4M3, FP32, Expected, rounded, values
from torch_fp8_ascend.testing.oracle import FP32_STEP

Interval = tuple[np.ndarray, np.ndarray]

_erf = np.vectorize(math.erf, otypes=[float])
_FUNCTIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
_STEEPEST = 1.13  # the largest slope of any of them, which is GELU's
_FUNCTION_ERROR = 16 * FP32_STEP  # relative to the argument, since 1 + erf cancels


def _middle(interval: Interval) -> Interval:
    """Its centre and radius."""
    return (interval[0] + interval[1]) / 2, (interval[1] - interval[0]) / 2


def _hull(*corners: np.ndarray) -> Interval:
    return np.minimum.reduce(corners), np.maximum.reduce(corners)


def gated(gate: Expected, up: Expected, act_fn: str) -> Interval:
    """act_fn(gate) * up, where each op rounds to the dtype of those two."""
    x, radius = _middle(gate.ends())
    error = _STEEPEST * radius + _FUNCTION_ERROR * abs(x)
    activated = Expected(_FUNCTIONS[act_fn](x), error, gate.dtype).ends()
    low, high = _hull(*(rounded(a * b, FP32) for a in activated for b in up.ends()))
    return rounded(low, gate.dtype), rounded(high, gate.dtype)


def quantized(
    x: Interval, recipe: str, static: float | None = None, dtype: torch.dtype = E4M3
) -> Interval:
    """What data times scale may be, once values within these bounds have been quantised."""
    if static is None:
        sizes = np.maximum(0, np.maximum(x[0], -x[1])), np.maximum(-x[0], x[1])
        grids = (oracle.quantize(torch.from_numpy(size), recipe, dtype)[1] for size in sizes)
        scales: Any = [oracle.per_element(grid, recipe, x[0].shape) for grid in grids]
    else:
        scales = [static]
    codes = [rounded(rounded(end / scale, FP32), dtype) for end in x for scale in scales]
    return _hull(*(code * scale for code in _hull(*codes) for scale in scales))


def projected(x: Interval, weight: Any, scales: Any, sums: str) -> Interval:
    """x @ (weight * scales).T and its error, as `oracle.product` takes them."""
    centre, radius = _middle(x)
    weight = weight * scales
    value, largest = centre @ weight.T, (abs(centre) + radius) @ abs(weight).T
    relative = (weight.shape[1] + 4) * FP32_STEP
    if sums == "folded":
        relative += oracle.folding_error(relative)
    elif sums != "fp32":
        # A narrow accumulator loses 2**-13 of its largest term, 34 times in each of four steps.
        relative += 136 * 2.0**-13
    return value, radius @ abs(weight).T + relative * largest


def _of_expert(weight: Any, scale: Any, recipe: str, expert: int) -> Interval:
    """Its weight, and a scale for each element."""
    grid = values(scale if recipe == "tensorwise" else scale[expert])
    grid = grid.reshape(len(grid) if grid.ndim else 1, -1)
    return values(weight[expert]), oracle.per_element(grid, recipe, weight.shape[1:])


def experts_product(
    rows: Any, weight: Any, scale: Any, offs: Any, recipe: str, backward: bool
) -> Expected:
    """Each expert's rows by its dequantised weight, which is transposed unless `backward`."""
    found = []
    for expert, x in enumerate(np.split(values(rows), offs.tolist())[:-1]):
        wide = np.multiply(*_of_expert(weight, scale, recipe, expert))
        found.append(oracle.product(x, wide.T if backward else wide, 1.0, 1.0))
    value, error = map(np.concatenate, zip(*found, strict=True))
    return Expected(value, error, FP32)


def mixture(
    x: Any,
    w13: Any,
    w13_scale: Any,
    w2: Any,
    w2_scale: Any,
    topk_weights: Any,
    topk_ids: Any,
    recipe: str,
    act_fn: str,
    activations: str,
    w13_input_scale: Any = None,
    w2_input_scale: Any = None,
    *,
    exact: bool = False,
    folded: bool = False,
    device: torch.device | None = None,
) -> Expected:
    """`fused_experts`. `exact` says that the data allow the first GEMM's sums no error."""
    of_inputs = {"tensorwise": "rowwise", "128x128": "1x128"}.get(recipe, recipe)
    dtype = x.dtype if activations == "weight_only" else E4M3
    sums = oracle.sums_on(device or x.device, dtype, x.shape[1], fast=False)
    sums = "folded" if folded else sums

    def narrowed(rows: Interval, static: Any) -> Interval:
        if activations == "weight_only":
            return rows
        return quantized(rows, of_inputs, None if static is None else static.item())

    ids, router = topk_ids.cpu().numpy(), values(topk_weights)
    rows = narrowed((values(x), values(x)), w13_input_scale)[0]
    total, error, largest = np.zeros((3, *x.shape))
    for expert in np.intersect1d(ids, range(len(w2))):
        tokens, slots = (ids == expert).nonzero()
        weight, scales = _of_expert(w13, w13_scale, recipe, expert)
        if exact:
            both = oracle.product(rows[tokens], weight, 1.0, scales, "exact")
        else:
            both = projected((rows[tokens],) * 2, weight, scales, sums)
        halves = zip(*(np.hsplit(y, 2) for y in both), strict=True)
        gate, up = (Expected(value, bound, x.dtype) for value, bound in halves)
        hidden = narrowed(gated(gate, up, act_fn), w2_input_scale)
        value, bound = projected(hidden, *_of_expert(w2, w2_scale, recipe, expert), sums)
        factor = router[tokens, slots, None]
        value, radius = _middle(Expected(value * factor, bound * abs(factor), x.dtype).ends())
        for into, term in ((total, value), (error, radius), (largest, abs(value) + radius)):
            np.add.at(into, tokens, term)
    return Expected(total, error + ids.shape[1] * FP32_STEP * largest, x.dtype)
