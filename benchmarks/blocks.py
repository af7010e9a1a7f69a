"""128-block and grouped GEMMs beside the stock ones: python -m benchmarks.blocks"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from benchmarks import race, results, timing
from benchmarks.results import Result
from benchmarks.scaled_mm import gemm_result, on_host, random_fp8, rotated_weights, size_class
from benchmarks.shapes import EXPERTS, LAYERS

Tensor = torch.Tensor
MS = (4, 16, 52, 128, 300, 1000, 2048, 3000, 4096, 8192)  # cuBLAS needs multiples of 4
TOKENS = (4, 32, 256, 1024)  # for each expert, on average


def checker(rows: Sequence[int], exact: Tensor) -> Callable[[str, Tensor], None]:
    """For the last columns of some rows, whose values in float64 are given."""

    def check(side: str, result: Tensor) -> None:
        got = result[:, -exact.shape[1] :].cpu()[rows].double()
        # A bf16 rounding, and a fast accumulator's truncations.
        torch.testing.assert_close(got, exact, rtol=2**-7, atol=2**-4 * exact.std().item())

    return check


def scales(*shape: int) -> Tensor:
    return torch.rand(shape, device=timing.accelerator()) + 0.5


def block_case(m: int, weights: Sequence[Tensor], row_major: bool) -> race.Outcome:
    n, k = weights[0].shape
    a, scale_a, scale_b = random_fp8(m, k), scales(k // 128, m).t(), scales(n // 128, k // 128).t()
    rows = [0, m // 2, m - 1]
    x = torch.stack([on_host(a[i]) * scale_a[i].cpu().repeat_interleave(128) for i in rows])
    w = on_host(weights[0][-128:]) * scale_b[:, -1].cpu().repeat_interleave(128)
    by_side = {  # cuBLAS wants A's scales contiguous along M, and CANN along K
        "stock": scale_a if a.is_cuda else scale_a.contiguous(),
        "ours": scale_a.contiguous() if row_major else scale_a,
    }

    def gemm(w: Tensor) -> Tensor:
        return torch._scaled_mm(a, w.t(), by_side[timing.side()], scale_b, out_dtype=torch.bfloat16)

    return race.eager(gemm, weights, checker(rows, x @ w.t()))


def grouped_case(tokens_each: int, weights: Sequence[Tensor], fast: bool) -> race.Outcome:
    """Tokens go to experts at random, so groups are ragged."""
    groups, n, k = weights[0].shape
    m = groups * tokens_each
    experts = torch.randint(groups, (m,)).sort().values
    offs = torch.bincount(experts, minlength=groups).cumsum(0).int().to(timing.accelerator())
    a, scale_a, scale_b = random_fp8(m, k), scales(m), scales(groups, n)
    rows = [0, m // 2, m - 1]
    exact = [
        on_host(weights[0][g, -128:]) @ on_host(a[i]) * (scale_a[i] * scale_b[g, -128:]).cpu()
        for i, g in zip(rows, experts[rows].tolist(), strict=True)
    ]
    rest = scale_a, scale_b, offs, None, None, torch.bfloat16, fast
    check = checker(rows, torch.stack(exact))
    return race.eager(lambda w: torch._scaled_grouped_mm(a, w.mT, *rest), weights, check)


def run(models: Sequence[str] = tuple(LAYERS)) -> Iterator[Result]:
    for model in models:
        for layer, (n, k) in LAYERS[model].items():
            weights = rotated_weights(n, k)
            for m, row_major in [*((m, False) for m in MS), (MS[-2], True)]:
                work = f"{size_class(m)}, 128-block{', our scales row-major' * row_major}"
                outcome = block_case(m, weights, row_major)
                yield gemm_result(work, f"{model} {layer}", (m, n, k), outcome, None)
    for layer, (groups, n, k) in EXPERTS.items():
        weights = [random_fp8(groups * n, k).view(groups, n, k) for _ in range(2)]
        for tokens, fast in itertools.product(TOKENS, (True, False)):
            work, m = f"grouped, rowwise, {'fast' if fast else 'exact'}", groups * tokens
            ours, stock, peak = grouped_case(tokens, weights, fast)
            share = timing.bandwidth_share(m * k + groups * n * k + 2 * m * n, ours)
            yield Result(work, layer, m, ours, stock, None, 2e-6 * m * n * k / ours, share, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=LAYERS, default=list(LAYERS))
    torch.manual_seed(0)
    found = results.collect(run(parser.parse_args().models))
    print(results.table(found), timing.describe_machine(), sep="\n")


if __name__ == "__main__":
    main()
