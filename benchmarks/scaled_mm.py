"""Our `torch._scaled_mm` beside the stock one: python -m benchmarks.scaled_mm"""

import argparse
import csv
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.shapes import LAYERS

MS = (1, 16, 64, 128, 512, 1000, 2048, 4096, 8192)
CLASSES: dict[str, Callable[[int], bool]] = {
    "M <= 128": lambda m: m <= 128,
    "128 < M < 2048": lambda m: 128 < m < 2048,
    "M >= 2048": lambda m: m >= 2048,
}
MODES = list(itertools.product(("tensorwise", "rowwise"), ("fast", "exact")))


def random_fp8(rows: int, k: int) -> torch.Tensor:
    values = torch.randn(rows, k, device=timing.accelerator(), dtype=torch.bfloat16)
    one = values.new_ones(1, dtype=torch.float32)
    return torch.ops.fp8_ascend.cast(values, one, torch.float8_e4m3fn)  # a 910B has no such cast


def check(result: torch.Tensor, a: torch.Tensor, w: torch.Tensor, *scales: torch.Tensor) -> None:
    """A spread of rows and columns, the last included, against float64 on the host."""
    rows, columns = (
        slice((size - 1) % step, None, step)
        for size, step in zip(result.shape, (131, 509), strict=True)
    )
    scale = (scales[0].cpu() * scales[1].cpu()).expand(result.shape)[rows, columns]
    x, y = (
        t.view(torch.uint8)[part].cpu().view(t.dtype).double()
        for t, part in ((a, rows), (w, columns))
    )
    exact = x @ y.t() * scale
    # bf16 rounding, and a fast accumulator's truncations, which add up like the terms themselves.
    allowed = 2**-8 * exact.abs() + 2**-4 * a.shape[1] ** 0.5 * scale
    if not ((result[rows, columns].cpu() - exact).abs() <= allowed).all():
        raise AssertionError(f"wrong result for {tuple(a.shape)} x {tuple(w.shape)}")


def measure(
    m: int, weights: Sequence[torch.Tensor], recipe: str, accumulation: str
) -> dict[str, float]:
    (n, k), device = weights[0].shape, timing.accelerator()
    a = random_fp8(m, k)
    shapes = ((m, 1), (1, n)) if recipe == "rowwise" else ((1,), (1,))
    scale_a, scale_b = (torch.rand(shape, device=device) + 0.5 for shape in shapes)

    def gemm(w: torch.Tensor) -> torch.Tensor:
        fast = accumulation == "fast"
        return torch._scaled_mm(a, w.t(), scale_a, scale_b, None, None, torch.bfloat16, fast)

    graphs = {}
    for side, switch in (("stock", fp8.disable), ("ours", fp8.enable)):
        switch(device)
        with fp8.record() as calls:
            check(gemm(weights[0]), a, weights[0], scale_a, scale_b)
        if len(calls) != (side == "ours"):
            raise AssertionError(f"the {side} side ran {calls}")
        graphs[side] = timing.capture(gemm, weights)
    return timing.microseconds(graphs, len(weights))


def rows(models: Sequence[str], ms: Sequence[int]) -> Iterator[dict[str, Any]]:
    for model in models:
        for layer, (n, k) in LAYERS[model].items():
            weights = [random_fp8(n, k) for _ in range(timing.copies_to_rotate(n * k))]
            for m, (recipe, accumulation) in itertools.product(ms, MODES):
                times = measure(m, weights, recipe, accumulation)
                yield {
                    **dict(layer=f"{model} {layer}", M=m, N=n, K=k),
                    **dict(recipe=recipe, accumulation=accumulation),
                    "stock_us": round(times["stock"], 1),
                    "ours_us": round(times["ours"], 1),
                    "TFLOPS": round(2e-6 * m * n * k / times["ours"]),
                    "GB/s": round(1e-3 * (m * k + n * k + 2 * m * n) / times["ours"]),
                    "speed": round(times["stock"] / times["ours"], 3),
                }


def summarise(results: Sequence[dict[str, Any]]) -> None:
    print(f"\nSpeed against stock, geometric mean (worst). {timing.describe_machine()}")
    print(f"| scales | accumulation | {' | '.join(CLASSES)} |")
    for mode in MODES:
        cells = list(mode)
        for contains in CLASSES.values():
            speeds = [
                row["speed"]
                for row in results
                if (row["recipe"], row["accumulation"]) == mode and contains(row["M"])
            ]
            cells.append(
                f"{statistics.geometric_mean(speeds):.2f} ({min(speeds):.2f})" if speeds else ""
            )
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--m", nargs="+", type=int, default=MS)
    parser.add_argument("--csv", type=Path, help="write every row to this file")
    options = parser.parse_args()
    results = []
    for row in rows(options.models, options.m):
        print(*(f"{name}={value}" for name, value in row.items()), flush=True)
        results.append(row)
    if options.csv:
        with options.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(results[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(results)
    summarise(results)


if __name__ == "__main__":
    main()
