"""Wrote the files beside it. It runs only on this release: on the CPU, and on each double."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import torch_fp8_ascend as fp8
from torch_fp8_ascend.cli import main, timing

HERE, DEVICE = Path(__file__).parent, sys.argv[1]
RECIPES = "tensorwise", "rowwise", "1x128", "128x128", "1x32"


def write_weights():
    """A layer of each scheme, and what they gave for one input."""
    torch.manual_seed(0)
    x, layers = torch.randn(3, 136).bfloat16(), torch.nn.ModuleList()
    for recipe, kind in itertools.product(RECIPES, ("dynamic", "static", "weight_only")):
        calibrate = (lambda layer: layer(x)) if kind == "static" else None
        wide = torch.nn.Linear(136, 6, dtype=torch.bfloat16)
        layers.append(fp8.nn.convert(wide, recipe, activations=kind, calibrate=calibrate))
    save_file(layers.state_dict(), HERE / "weights.safetensors")
    outputs = torch.stack([layer(x) for layer in layers])
    save_file({"x": x, "outputs": outputs}, HERE / "outputs.safetensors")


def write_tuning():
    """Every path that `tune` can choose wins one shape."""
    for recipe in ("rowwise", "128x128", "1x32"):
        offered = []

        def race(device, rivals, inputs, offered=offered):
            offered.append(list(rivals))
            winner = offered[0][len(offered) - 1]
            return {name: 1.0 if name == winner else 2.0 for name in rivals}

        timing.race = race
        while not offered or len(offered) < len(offered[0]):
            shape = f"16x{144 + 16 * len(offered)}x192"
            assert main(["tune", shape, "--recipes", recipe, "--device", DEVICE]) == 0
    for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("tuning*.json"):
        (HERE / path.name).write_bytes(path.read_bytes())


with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"], fp8.enable(DEVICE):
    write_tuning()
    if DEVICE == "cpu":
        write_weights()
