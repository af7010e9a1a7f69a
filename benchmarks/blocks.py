"""128-block and grouped GEMMs beside the stock ones: python -m benchmarks.blocks"""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.scaled_mm import CLASSES, random_fp8
from benchmarks.shapes import EXPERTS, LAYERS

Tensor = torch.Tensor
Result = tuple[str, str, dict[str, float]]  # the row of the summary, the case, and its times


def race(gemm: Callable[[Tensor], Tensor], weights: Sequence[Tensor]) -> dict[str, float]:
    graphs, results = {}, []
    for side, switch in (("stock", fp8.disable), ("ours", fp8.enable)):
        switch(timing.accelerator())
        with fp8.record() as calls:
            results.append(gemm(weights[0]).float())
        if len(calls) != (side == "ours"):
            raise AssertionError(f"the {side} side ran {calls}")
        graphs[side] = timing.capture(gemm, weights)
    # Two bf16 roundings, and a fast accumulator's truncations.
    torch.testing.assert_close(*results, rtol=2**-6, atol=2**-4 * results[0].std().item())
    return timing.microseconds(graphs, len(weights))


def scales(*shape: int) -> Tensor:
    return torch.rand(shape, device=timing.accelerator()) + 0.5


def block_case(m: int, weights: Sequence[Tensor]) -> dict[str, float]:
    n, k = weights[0].shape
    a, scale_a, scale_b = random_fp8(m, k), scales(k // 128, m).t(), scales(n // 128, k // 128).t()
    return race(
        lambda w: torch._scaled_mm(a, w.t(), scale_a, scale_b, out_dtype=torch.bfloat16), weights
    )


def grouped_case(tokens_each: int, weights: Sequence[Tensor], fast: bool) -> dict[str, float]:
    """Tokens go to experts at random, so groups are ragged."""
    groups, n, k = weights[0].shape
    m = groups * tokens_each
    counts = torch.bincount(torch.randint(groups, (m,)), minlength=groups)
    offs = counts.cumsum(0).int().to(timing.accelerator())
    a, rest = random_fp8(m, k), (scales(m), scales(groups, n), offs, None, None, torch.bfloat16)
    return race(lambda w: torch._scaled_grouped_mm(a, w.mT, *rest, fast), weights)


def block_results(models: Sequence[str]) -> Iterator[Result]:
    for model in models:
        for layer, (n, k) in LAYERS[model].items():
            weights = [random_fp8(n, k) for _ in range(timing.copies_to_rotate(n * k))]
            for m in (4, 16, 64, 128, 512, 1000, 2048, 4096, 8192):  # cuBLAS needs multiples of 4
                size = next(name for name, contains in CLASSES.items() if contains(m))
                yield f"128-block, {size}", f"{model} {layer}, M={m}", block_case(m, weights)


def grouped_results() -> Iterator[Result]:
    for layer, (groups, n, k) in EXPERTS.items():
        weights = [random_fp8(groups * n, k).view(groups, n, k) for _ in range(2)]
        for tokens, fast in itertools.product((4, 32, 256, 1024), (True, False)):
            row = f"grouped rowwise, {'fast' if fast else 'exact'}"
            yield row, f"{layer}, {tokens} tokens each", grouped_case(tokens, weights, fast)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=LAYERS, default=list(LAYERS))
    torch.manual_seed(0)
    speeds = defaultdict(list)
    for row, case, times in itertools.chain(
        block_results(parser.parse_args().models), grouped_results()
    ):
        speeds[row].append(times["stock"] / times["ours"])
        print(f"{row}; {case}: {times['stock']:.1f} / {times['ours']:.1f} us", flush=True)
    print(f"\nSpeed against stock, geometric mean (worst). {timing.describe_machine()}")
    for row, found in speeds.items():
        print(f"| {row} | {statistics.geometric_mean(found):.2f} ({min(found):.2f}) |")


if __name__ == "__main__":
    main()
