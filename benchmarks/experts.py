"""`fused_experts` with 128-block scales, beside DeepGEMM in the better of its two layouts."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from benchmarks import deepgemm, timing, workers
from benchmarks.race import Race
from benchmarks.results import Result
from benchmarks.scaled_mm import on_host, random_fp8, scales
from benchmarks.shapes import MIXTURES

Tensor = torch.Tensor
TOKENS = (1, 32, 512, 4096)
LAYOUTS = {"DeepGEMM, contiguous": False, "DeepGEMM, masked": True}
# Each of the two casts to FP8 adds about 3% of noise.
ERROR_LIMIT = 0.08


def stack(experts: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    data = random_fp8(experts * n, k).view(experts, n, k)
    return data, scales(experts, n // 128, k // 128) / k**0.5


def last_token(weights: list[Tensor], x: Tensor, router: Tensor, ids: Tensor) -> Tensor:
    """With no cast of the activations, in fp32."""
    values = on_host(torch.arange(256).byte().view(weights[0].dtype)).float().to(x.device)

    def product(step: int, expert: int, vector: Tensor) -> Tensor:
        data, scale = (x[expert] for x in weights[2 * step : 2 * step + 2])
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (values[data.view(torch.uint8).long()] * scale) @ vector

    total = torch.zeros_like(x[-1], dtype=torch.float32)
    for weight, expert in zip(router[-1].tolist(), ids[-1].tolist(), strict=True):
        gate, up = product(0, expert, x[-1].float()).chunk(2)
        total += weight * product(1, expert, F.silu(gate) * up)
    return total


def run(model: str, tokens: int) -> Iterator[Result]:
    (experts, top_k, hidden, inner), device = MIXTURES[model], timing.accelerator()
    weights = [*stack(experts, 2 * inner, hidden), *stack(experts, hidden, inner)]
    routings = []  # enough that the experts which they read overflow L2
    for _ in range(timing.copies_to_rotate(min(experts, tokens * top_k) * 3 * inner * hidden)):
        router, ids = torch.rand(tokens, experts, device=device).topk(top_k)
        routings.append((torch.randn(tokens, hidden, device=device).bfloat16(), router, ids.int()))
    right = last_token(weights, *routings[0])

    def check(side: str, result: Tensor) -> None:
        error = (result[-1] - right).norm() / right.norm()
        assert error < ERROR_LIMIT, f"{side} is {error:.0%} from fp32"

    race = Race(routings, check)
    for side, masked in LAYOUTS.items() if deepgemm.is_there() else ():
        workers.forget_compiled_code()
        race.enter(side, deepgemm.Experts(weights, routings, masked))
    race.enter_eager(lambda x: fp8.fused_experts(x[0], *weights, *x[1:], recipe="128x128"))
    work = "experts, 128-block"
    found = [replace(race.result(work, x, model, tokens), peak_memory=None) for x in LAYOUTS]
    yield from found
    yield replace(min(found, key=lambda x: x.peer_us or 0), peer="DeepGEMM, the better")


def jobs() -> dict[str, workers.Job]:
    cases = itertools.product(MIXTURES, TOKENS)
    return {f"{model} {tokens}": functools.partial(run, model, tokens) for model, tokens in cases}
