"""`torch._scaled_mm` with tensorwise and rowwise scales, beside the stock one."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from benchmarks import timing
from benchmarks.race import Check, Function, Race
from benchmarks.results import Result
from benchmarks.shapes import EVERY_LAYER
from benchmarks.workers import Job
from torch_fp8_ascend.testing.formats import values

MS = (1, 16, 50, 128, 300, 512, 1000, 2048, 3000, 4096, 8192)
CHECKED = 32  # the last columns of a result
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


def scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device=timing.accelerator()) + 0.5


def in_turn(weights: Sequence[torch.Tensor], m: int) -> Sequence[torch.Tensor]:
    """A large GEMM's own operands and result fill much of L2, so fewer weights overflow it."""
    return weights[: max(2, len(weights) // 4)] if m >= 2048 else weights


def some_rows(m: int) -> list[int]:
    return [0, m // 2, m - 1]


def checker(rows: Sequence[int], exact: torch.Tensor) -> Check:
    """For the last columns of some rows, whose values in float64 are given."""

    def check(side: str, result: torch.Tensor) -> None:
        got = result[rows, -exact.shape[1] :].cpu().double()
        # A bf16 rounding, and a fast accumulator's truncations.
        torch.testing.assert_close(got, exact, rtol=2**-7, atol=2**-4 * exact.std().item())

    return check


def last_rows(weight: torch.Tensor) -> torch.Tensor:
    return on_host(weight[-CHECKED:])


def enter_bf16(race: Race, m: int, wide: Sequence[torch.Tensor]) -> None:
    x = torch.randn(m, wide[0].shape[1], device=wide[0].device, dtype=torch.bfloat16)
    race.enter("bf16", functools.partial(torch.nn.functional.linear, x), in_turn(wide, m))


def widened(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.randn_like(w, dtype=torch.bfloat16) for w in weights]


def prepared(
    m: int, weights: Sequence[torch.Tensor], w: torch.Tensor, recipe: str, fast: bool = False
) -> tuple[Race, Function]:
    """`w` has the first weight's last rows."""
    (n, k), rows = weights[0].shape, some_rows(m)
    a, is_rowwise = random_fp8(m, k), recipe == "rowwise"
    scale_a, scale_b = (scales(m, 1), scales(1, n)) if is_rowwise else (scales(1, 1), scales(1, 1))
    x = torch.stack([on_host(a[i]) for i in rows]) * scale_a.cpu().expand(m, 1)[rows]
    race = Race(in_turn(weights, m), checker(rows, x @ w.t() * scale_b[:, -CHECKED:].cpu()))
    rest = scale_a, scale_b, None, None, torch.bfloat16, fast
    return race, lambda weight: torch._scaled_mm(a, weight.t(), *rest)


def run(layer: str) -> Iterator[Result]:
    weights = rotated_weights(*EVERY_LAYER[layer])
    wide, w = widened(weights), last_rows(weights[0])
    for m in MS:
        bf16_us = None
        for recipe, accumulation in MODES:
            race, gemm = prepared(m, weights, w, recipe, accumulation == "fast")
            if bf16_us is None:
                enter_bf16(race, m, wide)
            race.enter("stock", gemm)
            race.enter_eager(gemm)
            work = f"{size_class(m)}, {recipe}, {accumulation}"
            result = race.gemm_result(work, "stock", layer, m, *EVERY_LAYER[layer])
            result.bf16_us = bf16_us = bf16_us or result.bf16_us
            yield result


def jobs() -> dict[str, Job]:
    return {layer: functools.partial(run, layer) for layer in EVERY_LAYER}
