"""One side of `benchmarks.compare`: a process that prepares and times the cases it is told to.

It calls only the public API, so that it runs on an earlier release too.
"""

import functools
import itertools
import os
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import torch_fp8_ascend as fp8
from benchmarks import blocks, linear, timing, training
from benchmarks.scaled_mm import MODES, random_fp8, rotated_weights, size_class
from benchmarks.shapes import EXPERTS, LAYERS

Work = tuple[
    Callable[[Any], Any], Sequence[Any]
]  # a function, and the inputs that it takes in turn
MODELS, MS, BF16 = ("Llama-3-8B", "Qwen3-4B"), (1, 16, 128, 300, 1000, 2048, 4096), torch.bfloat16
HOST = "host time of an eager call"
weights = functools.lru_cache(maxsize=2)(rotated_weights)


def wide(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=timing.accelerator(), dtype=BF16)


def gemm(m: int, n: int, k: int, recipe: str, fast: bool = False) -> Work:
    by_k, by_m = blocks.scales(m, k // 128), blocks.scales(k // 128, m).t()
    scales = {
        "tensorwise": (blocks.scales(1), blocks.scales(1)),
        "rowwise": (blocks.scales(m, 1), blocks.scales(1, n)),
        "128-block": (by_m, blocks.scales(n // 128, k // 128).t()),
        "128-block, row-major": (by_k, blocks.scales(n // 128, k // 128).t()),
    }[recipe]
    a = random_fp8(m, k)
    return lambda w: torch._scaled_mm(a, w.t(), *scales, None, None, BF16, fast), weights(n, k)


def grouped(groups: int, n: int, k: int, tokens: int, fast: bool) -> Work:
    m, stacks = groups * tokens, [w.view(groups, n, k) for w in weights(groups * n, k)]
    offs = torch.bincount(torch.randint(groups, (m,)), minlength=groups).cumsum(0).int()
    a, scales = random_fp8(m, k), (blocks.scales(m), blocks.scales(groups, n))
    rest = *scales, offs.to(a.device), None, None, BF16, fast
    return lambda w: torch._scaled_grouped_mm(a, w.mT, *rest), stacks


def grouped_along_k(n: int) -> Work:
    a, scales = random_fp8(n, 8192), blocks.scales(8 * n)
    offs = (torch.arange(1, 9, device=a.device) * 1024 - 16).int()
    return lambda w: torch._scaled_grouped_mm(a, w.t(), scales, scales, offs), weights(n, 8192)[:3]


def quantise(m: int, k: int, recipe: str) -> Work:
    return functools.partial(fp8.quantize, recipe=recipe), [wide(m, k) for _ in range(5)]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def layer(m: int, n: int, k: int) -> Work:
    x, scale = wide(m, k), linear.weight_scale(weights(n, k)[0])
    return compiled(lambda w: linear.linear(x, w, scale, False)), weights(n, k)


def mlp(model: str, m: int, fast: bool) -> Work:
    ups, downs = (weights(*LAYERS[model][name]) for name in ("up", "down"))
    x, scales = wide(m, ups[0].shape[1]), [linear.weight_scale(w[0]) for w in (ups, downs)]

    def both(pair: Sequence[torch.Tensor]) -> torch.Tensor:
        hidden = linear.after_rms_norm(x, pair[0], scales[0], fast)
        return linear.after_silu(hidden, pair[1], scales[1], fast)

    return compiled(both), list(zip(ups, downs, strict=False))


def training_step(model: str, recipe: str) -> Work:
    module = training.Mlp(LAYERS[model]).to(timing.accelerator(), BF16)
    config = training.Float8LinearConfig.from_recipe_name(recipe)
    forward = compiled(training.convert_to_float8_training(module, config=config))
    x, upstream = (wide(training.TOKENS, module.up.in_features) for _ in range(2))
    inputs = [x.requires_grad_(), *module.parameters()]
    return lambda x: torch.autograd.grad(forward(x), inputs, upstream), [x] * 2


def cases() -> Iterator[tuple[str, Callable[..., Work], tuple[Any, ...]]]:
    """Each with its row of docs/performance.md."""
    for n, k in (shape for model in MODELS for shape in LAYERS[model].values()):
        for m, (recipe, mode) in itertools.product(MS, MODES):
            yield f"{size_class(m)}, {recipe}, {mode}", gemm, (m, n, k, recipe, mode == "fast")
        for m, recipe in (*((m, "128-block") for m in MS), (4096, "128-block, row-major")):
            yield f"{size_class(m)}, {recipe}", gemm, (m, n, k, recipe)
        for m in (1, 16):
            yield "compiled linear, M <= 16", layer, (m, n, k)
    for shape, tokens, fast in itertools.product([*EXPERTS.values()][2:], blocks.TOKENS, (0, 1)):
        yield f"grouped, {('exact', 'fast')[fast]}", grouped, (*shape, tokens, bool(fast))
    for n in (1024, 2048):
        yield "grouped along K", grouped_along_k, (n,)
    for k, recipe in itertools.product(
        (4096, 9728), ("rowwise", "tensorwise", "1x128", "128x128", "1x32")
    ):
        yield f"quantise, {recipe}", quantise, (8192, k, recipe)
    for model in MODELS:
        yield from (("compiled MLP, M <= 16", mlp, (model, m, False)) for m in (1, 16))
        yield "compiled MLP, M = 4096, exact", mlp, (model, 4096, False)
        yield "compiled MLP, M = 4096, fast", mlp, (model, 4096, True)
    for recipe in ("tensorwise", "rowwise"):
        yield f"training step, {recipe}", training_step, (MODELS[0], recipe)
    for m, recipe in itertools.product((1, 128, 4096), ("tensorwise", "rowwise")):
        yield HOST, gemm, (m, 4096, 512, recipe)


def timer(row: str, function: Callable[[Any], Any], inputs: Sequence[Any]) -> Callable[[], float]:
    if row == HOST:
        call, wait = functools.partial(function, inputs[0]), torch.accelerator.synchronize
        return lambda: 1e4 * min(timeit.repeat(call, wait, number=100, repeat=5))
    graph = {"": timing.capture(function, inputs)}
    return lambda: timing.microseconds(graph, len(inputs))[""]


def serve(answers: Any) -> None:
    """A number prepares that case, and an empty line times it."""
    every = list(cases())
    timing.serve("ours")
    timing.timing.ROUNDS = 1
    for line in sys.stdin:
        if line.strip():
            row, make, arguments = every[int(line)]
            torch.manual_seed(0)
            time = timer(row, *make(*arguments))
        print(time(), file=answers, flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        from benchmarks import hopper_tricks

        hopper_tricks.switch_off(sys.argv[1])
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # a compiler may print
        serve(pipe)
