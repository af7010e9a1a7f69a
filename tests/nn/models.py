"""Small models whose sizes are no multiple of any block."""

import torch
from torch import nn

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.inputs import BF16

K, N = 200, 136


def uneven(*shape, dtype=BF16, device=DEVICE):
    """Magnitudes differ along both dimensions, so that a misplaced scale shows."""
    rows, columns = torch.linspace(0.3, 3, shape[-2])[:, None], torch.linspace(2, 0.1, shape[-1])
    return (torch.randn(shape) * rows * columns).to(device, dtype)


def float_layer(bias=True, dtype=BF16, device=DEVICE):
    layer = nn.Linear(K, N, bias, device, dtype)
    layer.weight.data = uneven(N, K, dtype=dtype, device=device) / 16
    return layer


def converted(model, recipe="rowwise", activations="dynamic", sample=None, **options):
    if activations == "static":
        options["calibrate"] = lambda model: model(sample)
    return fp8.nn.convert(model, recipe, activations=activations, **options)


def fp8_layer(recipe="rowwise", activations="dynamic", bias=True, dtype=BF16, device=DEVICE):
    sample = uneven(4, K, dtype=dtype, device=device)
    return converted(float_layer(bias, dtype, device), recipe, activations, sample)


class LanguageModel(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(40, K)
        self.norm = nn.LayerNorm(K)
        self.up, self.down = nn.Linear(K, N), nn.Linear(N, K, bias=False)
        self.lm_head = nn.Linear(K, 40, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight
        self.bfloat16()

    def forward(self, tokens):
        return self.lm_head(self.down(self.up(self.norm(self.embed(tokens))).relu()))


def on_meta(make=LanguageModel):
    with torch.device("meta"):
        return make()
