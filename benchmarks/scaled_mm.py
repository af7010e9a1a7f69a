"""Our `torch._scaled_mm` beside the stock one: python -m benchmarks.scaled_mm"""

import argparse
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import race, results, timing
from benchmarks.results import Result
from benchmarks.shapes import LAYERS
from torch_fp8_ascend.testing.formats import values

MS = (1, 16, 50, 128, 300, 512, 1000, 2048, 3000, 4096, 8192)
MODES = list(itertools.product(("tensorwise", "rowwise"), ("fast", "exact")))


def size_class(m: int) -> str:
    return "M <= 128" if m <= 128 else "128 < M < 2048" if m < 2048 else "M >= 2048"


def rotated_weights(n: int, k: int) -> list[torch.Tensor]:
    return [random_fp8(n, k) for _ in range(timing.copies_to_rotate(n * k))]


def random_fp8(rows: int, k: int) -> torch.Tensor:
    values = torch.randn(rows, k, device=timing.accelerator(), dtype=torch.bfloat16)
    one = values.new_ones(1, dtype=torch.float32)
    return torch.ops.fp8_ascend.cast(values, one, torch.float8_e4m3fn)  # a 910B has no such cast


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values(tensor))


def check(result: torch.Tensor, a: torch.Tensor, w: torch.Tensor, *scales: torch.Tensor) -> None:
    """A spread of rows and columns, the last included, against float64 on the host."""
    rows, columns = (
        slice((size - 1) % step, None, step)
        for size, step in zip(result.shape, (131, 509), strict=True)
    )
    by_row, by_column = (x.cpu().expand(result.shape)[rows, columns] for x in scales)
    scale = by_row * by_column
    x, y = on_host(a[rows]), on_host(w[columns])
    exact = x @ y.t() * scale
    # bf16 rounding, and a fast accumulator's truncations, which add up like the terms themselves.
    allowed = 2**-8 * exact.abs() + 2**-4 * a.shape[1] ** 0.5 * scale
    if not ((result[rows, columns].cpu() - exact).abs() <= allowed).all():
        raise AssertionError(f"wrong result for {tuple(a.shape)} x {tuple(w.shape)}")


def measure(
    m: int, weights: Sequence[torch.Tensor], recipe: str, accumulation: str
) -> race.Outcome:
    n, k = weights[0].shape
    a, fast = random_fp8(m, k), accumulation == "fast"
    shapes = ((m, 1), (1, n)) if recipe == "rowwise" else ((1,), (1,))
    scale_a, scale_b = (torch.rand(shape, device=a.device) + 0.5 for shape in shapes)
    return race.eager(
        lambda w: torch._scaled_mm(a, w.t(), scale_a, scale_b, None, None, torch.bfloat16, fast),
        weights,
        lambda side, result: check(result, a, weights[0], scale_a, scale_b),
    )


def gemm_result(
    work: str, case: str, sizes: tuple[int, int, int], outcome: race.Outcome, bf16: float | None
) -> Result:
    (m, n, k), (ours, stock, peak) = sizes, outcome
    share = timing.bandwidth_share(m * k + n * k + 2 * m * n, ours)
    return Result(work, case, m, ours, stock, bf16, 2e-6 * m * n * k / ours, share, peak)


def run(models: Sequence[str] = tuple(LAYERS), ms: Sequence[int] = MS) -> Iterator[Result]:
    for model in models:
        for layer, (n, k) in LAYERS[model].items():
            weights = rotated_weights(n, k)
            wide = [torch.randn_like(w, dtype=torch.bfloat16) for w in weights]
            for m in ms:
                x = torch.randn(m, k, device=wide[0].device, dtype=torch.bfloat16)
                bf16 = timing.alone(functools.partial(torch.nn.functional.linear, x), wide)
                for recipe, accumulation in MODES:
                    work = f"{size_class(m)}, {recipe}, {accumulation}"
                    outcome = measure(m, weights, recipe, accumulation)
                    yield gemm_result(work, f"{model} {layer}", (m, n, k), outcome, bf16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--m", nargs="+", type=int, default=MS)
    parser.add_argument("--csv", type=Path, help="write every row to this file")
    options = parser.parse_args()
    found = results.collect(run(options.models, options.m))
    if options.csv:
        results.write(found, options.csv)
    print(results.table(found), timing.describe_machine(), sep="\n")


if __name__ == "__main__":
    main()
