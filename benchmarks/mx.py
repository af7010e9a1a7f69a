"""MXFP8 and MXFP4 GEMMs, beside a bf16 matmul. Hopper has no stock kernel for them."""

import functools
from collections.abc import Iterator, Sequence

import torch

from benchmarks import scaled_mm, timing
from benchmarks.race import Function, Race
from benchmarks.results import Result
from benchmarks.scaled_mm import on_host, random_fp8
from benchmarks.shapes import EVERY_LAYER
from benchmarks.workers import Job

Tensor = torch.Tensor
MS = {"MXFP8": (1, 16, 50, 128, 512, 2048, 4096, 8192), "MXFP4": (1, 16, 50, 2048)}


def random_data(name: str, rows: int, k: int) -> Tensor:
    if name == "MXFP8":
        return random_fp8(rows, k)
    codes = torch.randint(256, (rows, k // 2), device=timing.accelerator(), dtype=torch.uint8)
    return codes.view(torch.float4_e2m1fn_x2)


def operand(name: str, rows: int, k: int) -> tuple[Tensor, Tensor]:
    """The scales lie as `quantize` gives them."""
    shape, device = (rows, k // 64, 2), timing.accelerator()
    codes = torch.randint(124, 131, shape, device=device, dtype=torch.uint8)
    return random_data(name, rows, k), codes.view(torch.float8_e8m0fnu)


def exact_rows(data: Tensor, scale: Tensor, rows: slice) -> Tensor:
    return on_host(data[rows]) * on_host(scale[rows]).flatten(1).repeat_interleave(32, 1)


def prepared(
    name: str, m: int, k: int, weights: Sequence[Tensor], w: Tensor
) -> tuple[Race, Function]:
    (a, scale_a), rows = operand(name, m, k), scaled_mm.some_rows(m)
    x = torch.cat([exact_rows(a, scale_a, slice(i, i + 1)) for i in rows])
    race = Race(scaled_mm.in_turn(weights, m), scaled_mm.checker(rows, x @ w.t()))

    def gemm(weight: Sequence[Tensor]) -> Tensor:
        data, scale = (x.transpose(0, 1) for x in weight)
        return torch._scaled_mm(a, data, scale_a, scale, out_dtype=torch.bfloat16)

    return race, gemm


def run(name: str, layer: str) -> Iterator[Result]:
    n, k = EVERY_LAYER[layer]
    count = timing.copies_to_rotate(n * k // (2 if name == "MXFP4" else 1))
    weights: list = [operand(name, n, k) for _ in range(count)]
    wide = [torch.randn(n, k, device=timing.accelerator(), dtype=torch.bfloat16) for _ in weights]
    w = exact_rows(weights[0][0], weights[0][1], slice(-scaled_mm.CHECKED, None))
    for m in MS[name]:
        race, gemm = prepared(name, m, k, weights, w)
        scaled_mm.enter_bf16(race, m, wide)
        race.enter_eager(gemm)
        size = "M <= 64" if m <= 64 else "64 < M < 2048" if m < 2048 else "M >= 2048"
        yield race.result(f"{size}, {name}", "bf16", layer, m, 2 * m * n * k)


def jobs() -> dict[str, Job]:
    return {f"{x} {layer}": functools.partial(run, x, layer) for x in MS for layer in EVERY_LAYER}
