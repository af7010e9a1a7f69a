"""RMSNorm and a gated MLP, compiled, beside stock: python -m benchmarks --only mlp"""

import itertools
from collections.abc import Iterator

import torch

from benchmarks import linear, timing
from benchmarks.results import Result
from benchmarks.scaled_mm import rotated_weights
from benchmarks.shapes import LAYERS

SIZES = ((1, False), (16, False), (4096, False), (4096, True))  # M, and fast accumulation


def measure(model: str, m: int, fast: bool) -> Result:
    ups, downs = (rotated_weights(*LAYERS[model][name]) for name in ("up", "down"))
    up_scale, down_scale = linear.weight_scale(ups[0]), linear.weight_scale(downs[0])
    x = torch.randn(m, ups[0].shape[1], device=timing.accelerator()).bfloat16()

    def mlp(weights: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        hidden = linear.after_rms_norm(x, weights[0], up_scale, fast)
        return linear.after_silu(hidden, weights[1], down_scale, fast)

    ours, stock, peak = linear.beside_eager(mlp, list(zip(ups, downs, strict=False)))
    size = "M <= 16" if m <= 16 else f"M = {m}, {'fast' if fast else 'exact'}"
    share = timing.bandwidth_share(2 * x.nbytes + ups[0].nbytes + downs[0].nbytes, ours)
    return Result(
        f"compiled RMSNorm and MLP, {size}", model, m, ours, stock, None, None, share, peak
    )


def run() -> Iterator[Result]:
    for (m, fast), model in itertools.product(SIZES, LAYERS):
        yield measure(model, m, fast)
