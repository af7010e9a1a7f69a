"""A transformer's MLP block, and functions that resemble one."""

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests import recipes
from tests.devices import DEVICE
from tests.inputs import BF16


class Mlp(torch.nn.Module):
    """If `merged`, `gate` holds the weight of `up` too."""

    def __init__(self, merged=False, join=lambda gate, up: F.silu(gate) * up, sizes=(256, 384)):
        super().__init__()
        (hidden, inner), self.merged, self.join = sizes, merged, join
        self.gain = torch.nn.Parameter(torch.randn(hidden))
        self.gate = torch.nn.Linear(hidden, inner * (1 + merged))
        self.up, self.down = torch.nn.Linear(hidden, inner), torch.nn.Linear(inner, hidden)

    def forward(self, x):
        normed = recipes.rms_norm(x, self.gain)
        both = (
            self.gate(normed).chunk(2, -1) if self.merged else (self.gate(normed), self.up(normed))
        )
        return x + self.down(self.join(*both))

    def converted(self, recipe, activations="dynamic"):
        sample = torch.randn(8, len(self.gain), dtype=BF16)
        calibrate = (lambda x: (x(sample), x.up(sample))) if activations == "static" else None
        model = fp8.nn.convert(
            self.bfloat16(), recipe, activations=activations, calibrate=calibrate
        )
        return model.to(DEVICE)


def _gate_is_returned(x, merged, first, second):
    gate = first(x)
    return gate * second(x), gate


def _a_half_is_summed(x, merged, first, second):
    gate, up = merged(x).chunk(2, -1)
    return gate * up, up.sum()


# Each takes an input, a layer of 768 outputs, and two of 384.
NOT_ONE_GEMM = {
    "other inputs": lambda x, merged, first, second: first(x) * second(x.flip(0)),
    "other scales": lambda x, merged, first, second: first(x) * second(x * 3),
    "gate is returned": _gate_is_returned,
    "a half is summed": _a_half_is_summed,
    "interleaved": lambda x, merged, *_: (y := merged(x))[:, ::2] * y[:, 1::2],
    "overlapping": lambda x, merged, *_: (y := merged(x))[:, :384] * y[:, 128:512],
    "thirds": lambda x, merged, *_: (y := merged(x))[:, :256] * y[:, 256:512],
    "halves of the rows": lambda x, merged, *_: (y := merged(x))[:10] * y[10:],
    "halves of each head": lambda x, merged, *_: torch.mul(
        *merged(x).view(20, 3, 256).chunk(2, -1)
    ),
    "one row of up": lambda x, merged, first, second: first(x) * second(x)[:1],
    "up is reshaped": lambda x, merged, first, second: first(x) * second(x).view(384, 20).t(),
}
