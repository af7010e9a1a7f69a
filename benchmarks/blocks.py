"""128-block and grouped GEMMs, beside the stock ones and DeepGEMM."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from benchmarks import deepgemm, scaled_mm, timing
from benchmarks.race import Function, Race
from benchmarks.results import Result
from benchmarks.scaled_mm import checker, on_host, random_fp8, scales, some_rows
from benchmarks.shapes import EVERY_LAYER, EXPERTS
from benchmarks.workers import Job

Tensor = torch.Tensor
MS = (1, 4, 16, 52, 128, 300, 1000, 2048, 3000, 4096, 8192)  # cuBLAS needs multiples of 4
TOKENS = (4, 32, 256, 1024)  # for each expert, on average


def prepared(
    m: int, weights: Sequence[Tensor], w: Tensor, row_major: bool, with_deepgemm: bool = False
) -> tuple[Race, Function]:
    (n, k), rows = weights[0].shape, some_rows(m)
    a, along_m, scale_b = random_fp8(m, k), scales(k // 128, m).t(), scales(n // 128, k // 128)
    x = torch.stack([on_host(a[i]) * along_m[i].cpu().repeat_interleave(128) for i in rows])
    exact = x @ (w * scale_b[-1].cpu().repeat_interleave(128)).t()
    race, along_k = Race(scaled_mm.in_turn(weights, m), checker(rows, exact)), along_m.contiguous()
    if with_deepgemm and deepgemm.is_there():
        race.enter("DeepGEMM", deepgemm.gemm(a, along_m, scale_b))

    def gemm(weight: Tensor) -> Tensor:
        """cuBLAS wants A's scales contiguous along M, and CANN along K."""
        scale_a = along_k if (row_major if timing.is_ours() else not a.is_cuda) else along_m
        return torch._scaled_mm(a, weight.t(), scale_a, scale_b.t(), out_dtype=torch.bfloat16)

    return race, gemm


def run(layer: str) -> Iterator[Result]:
    weights = scaled_mm.rotated_weights(*EVERY_LAYER[layer])
    w = scaled_mm.last_rows(weights[0])
    for m, row_major in [*((m, False) for m in MS), (4096, True)]:
        with_deepgemm, case = m <= 64 or row_major, (layer, m, *EVERY_LAYER[layer])
        race, gemm = prepared(m, weights, w, row_major, with_deepgemm)
        if m % 4 == 0:
            race.enter("stock", gemm)
        race.enter_eager(gemm)
        work = f"{scaled_mm.size_class(m)}, 128-block{', our scales row-major' * row_major}"
        if m % 4 == 0:
            yield race.gemm_result(work, "stock", *case)
        if with_deepgemm:
            yield race.gemm_result(work if row_major else "M <= 64, 128-block", "DeepGEMM", *case)


def grouped(tokens_each: int, weights: Sequence[Tensor], fast: bool) -> tuple[Race, Function]:
    """Tokens go to experts at random, so groups are ragged."""
    groups, n, k = weights[0].shape
    m = groups * tokens_each
    experts, rows = torch.randint(groups, (m,)).sort().values, some_rows(m)
    offs = torch.bincount(experts, minlength=groups).cumsum(0).int().to(timing.accelerator())
    a, scale_a, scale_b = random_fp8(m, k), scales(m), scales(groups, n)
    exact = [
        on_host(weights[0][g, -16:]) @ on_host(a[i]) * (scale_a[i] * scale_b[g, -16:]).cpu()
        for i, g in zip(rows, experts[rows].tolist(), strict=True)
    ]
    rest = scale_a, scale_b, offs, None, None, torch.bfloat16, fast
    race = Race(weights, checker(rows, torch.stack(exact)))
    return race, lambda w: torch._scaled_grouped_mm(a, w.mT, *rest)


def run_grouped(layer: str) -> Iterator[Result]:
    groups, n, k = EXPERTS[layer]
    weights = [random_fp8(groups * n, k).view(groups, n, k) for _ in range(2)]
    for tokens, fast in itertools.product(TOKENS, (True, False)):
        (race, gemm), m = grouped(tokens, weights, fast), groups * tokens
        race.enter("stock", gemm)
        race.enter_eager(gemm)
        work, least = f"grouped, rowwise, {'fast' if fast else 'exact'}", (m + groups * n) * k
        yield race.result(work, "stock", layer, m, 2 * m * n * k, least + 2 * m * n)


def jobs() -> dict[str, Job]:
    dense: dict[str, Job] = {layer: functools.partial(run, layer) for layer in EVERY_LAYER}
    return dense | {f"grouped {x}": functools.partial(run_grouped, x) for x in EXPERTS}
