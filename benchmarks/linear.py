"""A compiled, dynamically quantised linear layer beside stock: python -m benchmarks.linear"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import race, results, timing
from benchmarks.results import Result
from benchmarks.scaled_mm import rotated_weights
from benchmarks.shapes import LAYERS

Tensor = torch.Tensor


def linear(x: Tensor, weight: Tensor, weight_scale: Tensor, fast: bool) -> Tensor:
    rowwise = weight_scale.numel() > 1
    amax = x.abs().amax(-1, keepdim=True) if rowwise else x.abs().amax()
    scale = 448.0 / amax.float().clamp(min=1e-12)
    data = (x.float() * scale).clamp(-448, 448).to(weight.dtype)
    return torch._scaled_mm(data, weight.t(), 1 / scale, weight_scale, None, None, x.dtype, fast)


def after_rms_norm(x: Tensor, *weights: Any) -> Tensor:
    wide = x.float()
    return linear(
        (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), *weights
    )


def after_silu(x: Tensor, *weights: Any) -> Tensor:
    gate, up = x.chunk(2, -1)
    return linear(F.silu(gate) * up, *weights)


# The function, whether its scales are rowwise, and its input's width as a multiple of K.
CASES: dict[str, tuple[Callable[..., Tensor], bool, int]] = {
    "rowwise": (linear, True, 1),
    "tensorwise": (linear, False, 1),
    "rms_norm": (after_rms_norm, True, 1),
    "silu": (after_silu, True, 2),
}


def weight_scale(weight: Tensor, rowwise: bool = True) -> Tensor:
    n, k = weight.shape
    return (torch.rand((1, n) if rowwise else (), device=weight.device) + 0.5) / k**0.5


def beside_eager(function: Callable[[Any], Tensor], inputs: Sequence[Any]) -> race.Outcome:
    timing.serve("ours")
    right = function(inputs[0]).float()

    def check(side: str, result: Tensor) -> None:
        # Stock skips a bf16 rounding, which changes some FP8 codes.
        error = (result.float() - right).norm() / right.norm()
        assert error < (0.02 if side == "ours" else 0.08), f"{side} is {error:.1%} from eager"

    return race.compiled(function, inputs, check)


def measure(case: str, model: str, layer: str, m: int, fast: bool) -> Result:
    (function, rowwise, width), (n, k) = CASES[case], LAYERS[model][layer]
    weights = rotated_weights(n, k)
    x = torch.randn(m, width * k, device=timing.accelerator()).bfloat16()
    scale = weight_scale(weights[0], rowwise)
    ours, stock, peak = beside_eager(lambda weight: function(x, weight, scale, fast), weights)
    work = f"compiled linear, {case}, M {'<= 16' if m <= 16 else f'= {m}'}{', fast' * fast}"
    share = timing.bandwidth_share(x.nbytes + n * k + 2 * m * n, ours)
    return Result(work, f"{model} {layer}", m, ours, stock, None, None, share, peak)


def run(
    models: Sequence[str] = tuple(LAYERS),
    cases: Sequence[str] = ("rowwise",),
    ms: Sequence[int] = (1, 16),
    fast: bool = False,
) -> Iterator[Result]:
    for case, model, m in itertools.product(cases, models, ms):
        yield from (measure(case, model, layer, m, fast) for layer in LAYERS[model])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=LAYERS, default="Llama-3-8B")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--m", nargs="+", type=int, default=(1, 4, 16, 4096))
    parser.add_argument("--fast-accum", action="store_true")
    options = parser.parse_args()
    found = results.collect(run([options.model], options.cases, options.m, options.fast_accum))
    print(results.table(found), timing.describe_machine(), sep="\n")


if __name__ == "__main__":
    main()
