"""A compiled Llama-3-8B decoder layer with rowwise scales, beside bf16 and stock torchao."""

import copy
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.race import Race
from benchmarks.results import Result
from benchmarks.shapes import LAYERS
from benchmarks.workers import Job

HEAD = 128
CALLS = 8
# Each of the three FP8 GEMMs in a row adds about 4% of noise.
ERROR_LIMIT = 0.15


class DecoderLayer(nn.Module):
    """M tokens of one sequence attend to each other. There is no cache of earlier ones."""

    def __init__(self, shapes: dict[str, tuple[int, int]]) -> None:
        super().__init__()
        self.qkv, self.o, self.up, self.down = (
            nn.Linear(k, n, bias=False) for n, k in shapes.values()
        )
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(self.o.out_features) for _ in range(2))

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        queries = self.o.in_features // HEAD
        q, k, v = heads.split([queries, *[(heads.shape[1] - queries) // 2] * 2], dim=1)
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    left, right = x.chunk(2, -1)
    return x * cos + torch.cat([-right, left], -1) * sin


def inputs(m: int, width: int, device: torch.device) -> list[torch.Tensor]:
    angles = torch.outer(torch.arange(m), 5e5 ** -(torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)
    tensors = torch.randn(1, m, width) / 8, angles.cos(), angles.sin()
    return [tensor.to(device, torch.bfloat16) for tensor in tensors]


@torch.no_grad()
def run(m: int) -> Iterator[Result]:
    device = timing.accelerator()
    with device:
        wide = DecoderLayer(LAYERS["Llama-3-8B"]).bfloat16()
    x, *angles = inputs(m, wide.o.out_features, device)
    right = (wide(x, *angles) - x).float()

    def check(side: str, result: torch.Tensor) -> None:
        error = ((result - x).float() - right).norm() / right.norm()
        assert error < ERROR_LIMIT, f"{side} is {error:.0%} from eager bf16"

    ours = fp8.nn.convert(copy.deepcopy(wide), "rowwise")
    race = Race([x] * CALLS, check)  # one layer's weights overflow L2, so none are rotated
    race.enter_compiled("bf16", lambda x: wide(x, *angles))
    if device.type == "cuda":  # stock torchao refuses an NPU
        # Its Inductor settings are global, and would reach the other sides too.
        config = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow(), set_inductor_config=False
        )
        ao.quantize_(theirs := copy.deepcopy(wide), config)
        race.enter_compiled("torchao", lambda x: theirs(x, *angles))
    race.enter_ours_compiled(lambda x: ours(x, *angles))
    yield race.result(f"compiled decoder layer, M = {m}", "torchao", "Llama-3-8B", m)


def jobs() -> dict[str, Job]:
    return {f"Llama-3-8B {m}": functools.partial(run, m) for m in (1, 16, 4096)}
