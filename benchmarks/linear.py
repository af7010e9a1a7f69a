"""A compiled, dynamically quantised linear layer beside stock: python -m benchmarks.linear"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.scaled_mm import random_fp8
from benchmarks.shapes import LAYERS

Tensor = torch.Tensor


def linear(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor, fast: bool) -> Tensor:
    rowwise = weight_scale.numel() > 1
    amax = x.abs().amax(-1, keepdim=True) if rowwise else x.abs().amax()
    scale = 448.0 / amax.float().clamp(min=1e-12)
    data = (x.float() * scale).clamp(-448, 448).to(weight.dtype)
    return torch._scaled_mm(data, weight.t(), 1 / scale, weight_scale, bias, None, x.dtype, fast)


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


def peak_bytes(function: Callable[[], object]) -> int:
    backend = torch.get_device_module(timing.accelerator())
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    function()
    return backend.max_memory_allocated() - before


def measure(
    case: str, m: int, weights: list[Tensor], fast: bool
) -> tuple[dict[str, float], dict[str, int]]:
    (function, rowwise, width), device = CASES[case], timing.accelerator()
    n, k = weights[0].shape
    x = torch.randn(m, width * k, device=device).bfloat16()
    weight_scale = (torch.rand((1, n) if rowwise else (), device=device) + 0.5) / k**0.5
    rest = weight_scale, torch.randn(n, device=device).bfloat16(), fast
    fp8.disable(device)
    right = function(x, weights[0], *rest).float()
    graphs, peaks, layer = {}, {}, torch.compile(function, dynamic=False, fullgraph=True)
    for side, switch in (("stock", fp8.disable), ("ours", fp8.enable)):
        torch.compiler.reset()
        switch(device)
        result = layer(x, weights[0], *rest).float()
        if side == "ours":
            torch.testing.assert_close(result, right, rtol=0.02, atol=0.15)
        else:  # it skips a bf16 rounding, which changes some FP8 codes and so a few results by more
            assert (result - right).norm() < 0.05 * right.norm()
        peaks[side] = peak_bytes(lambda: layer(x, weights[0], *rest))
        graphs[side] = timing.capture(lambda weight: layer(x, weight, *rest), weights)
    return timing.microseconds(graphs, len(weights)), peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=LAYERS, default="Llama-3-8B")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--m", nargs="+", type=int, default=(1, 4, 16, 4096))
    parser.add_argument("--fast-accum", action="store_true")
    options = parser.parse_args()
    layers = LAYERS[options.model]
    weights = [
        [random_fp8(n, k) for _ in range(timing.copies_to_rotate(n * k))]
        for n, k in layers.values()
    ]
    print(f"| case | M | {' | '.join(layers)} | speed | peak memory |")
    for case, m in itertools.product(options.cases, options.m):
        results = [measure(case, m, copies, options.fast_accum) for copies in weights]
        cells = [f"{times['stock']:.1f} / {times['ours']:.1f}" for times, _ in results]
        speed = statistics.geometric_mean(times["stock"] / times["ours"] for times, _ in results)
        memory = max(peaks["ours"] / peaks["stock"] for _, peaks in results)
        print(f"| {case} | {m} | {' | '.join(cells)} | {speed:.2f}x | {memory:.2f}x |", flush=True)
    print(f"Microseconds, stock / ours. {timing.describe_machine()}")


if __name__ == "__main__":
    main()
