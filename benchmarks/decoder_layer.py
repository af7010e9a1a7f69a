"""A Llama-3-8B decoder layer beside bf16 and torchao: python -m benchmarks.decoder_layer"""

import argparse
import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.shapes import LAYERS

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


def with_torchao(layer: nn.Module, options: Any) -> nn.Module:
    granularity = ao.PerTensor() if options.recipe == "tensorwise" else ao.PerRow()
    config = (
        ao.Float8WeightOnlyConfig
        if options.weight_only
        else ao.Float8DynamicActivationFloat8WeightConfig
    )
    # Its Inductor settings are global, and would reach the other sides too.
    ao.quantize_(layer, config(granularity=granularity, set_inductor_config=False))
    return layer


def with_ours(layer: nn.Module, options: Any) -> nn.Module:
    activations = "weight_only" if options.weight_only else "dynamic"
    return fp8.nn.convert(layer, options.recipe, activations=activations)


def measure(
    layers: dict[str, nn.Module], given: list[torch.Tensor]
) -> tuple[dict[str, float], dict[str, int]]:
    x = given[0]
    right = (layers["bf16"](*given) - x).float()
    graphs, peaks = {}, {}
    for side, layer in layers.items():
        torch.compiler.reset()
        (fp8.enable if side == "ours" else fp8.disable)(x.device)
        call = functools.partial(torch.compile(layer, dynamic=False, fullgraph=True), *given)
        error = ((call() - x).float() - right).norm() / right.norm()
        assert error < ERROR_LIMIT, f"{side} is {error:.0%} from eager bf16"
        peaks[side] = timing.peak_bytes(call)
        # One layer's weights overflow L2, so there is no need to rotate them.
        graphs[side] = timing.capture(lambda function: function(), [call] * CALLS)
    return timing.microseconds(graphs, CALLS), peaks


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", nargs="+", type=int, default=(1, 16, 4096))
    parser.add_argument("--recipe", default="rowwise", help="torchao's is rowwise or tensorwise")
    parser.add_argument("--weight-only", action="store_true")
    options = parser.parse_args()
    device = timing.accelerator()
    allocated = torch.get_device_module(device).memory_allocated
    torch.manual_seed(0)
    with device:
        original = DecoderLayer(LAYERS["Llama-3-8B"]).bfloat16()

    layers, resident = {}, {}
    sides = {"bf16": lambda layer, _: layer, "torchao": with_torchao, "ours": with_ours}
    for side, prepare in sides.items():
        before = allocated()
        layers[side] = prepare(copy.deepcopy(original), options)
        resident[side] = allocated() - before

    print(f"| M | {' | '.join(sides)} | speed against bf16 | against torchao |")
    for m in options.m:
        times, peaks = measure(layers, inputs(m, original.o.out_features, device))
        cells = [f"{times[s]:.1f} µs, {(resident[s] + peaks[s]) / 2**20:.0f} MiB" for s in sides]
        cells += [f"{times[rival] / times['ours']:.2f}x" for rival in ("bf16", "torchao")]
        print(f"| {m} | {' | '.join(cells)} |", flush=True)
    print(f"Memory is the weights plus one call's peak. {timing.describe_machine()}")


if __name__ == "__main__":
    main()
