"""Train a small transformer in bf16 and with torchao's FP8 recipes, on our kernels and stock's."""

import argparse
import csv
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import torch_fp8_ascend as fp8

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
SIDES = ("bf16", "stock", "ours")
HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


class ByteModel(nn.Module):
    def __init__(self, width: int, depth: int, length: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.bytes(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def train(options: Any, device: torch.device, recipe: str | None) -> list[float]:
    """Every run starts from the same weights and sees the same batches of Python's manual."""
    torch.manual_seed(0)
    model = ByteModel(options.width, options.depth, options.length).to(device, torch.bfloat16)
    if recipe:
        convert_to_float8_training(model.blocks, config=Float8LinearConfig.from_recipe_name(recipe))
    if options.compile:
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(fullgraph=True)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    windows = text.unfold(0, options.length + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for batch in batches:
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def save(curves: dict[str, list[float]], recipes: list[str], folder: Path) -> None:
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "training_loss.csv", "w", newline="") as file:
        rows = ([f"{loss:.4f}" for loss in step] for step in zip(*curves.values(), strict=True))
        csv.writer(file, lineterminator="\n").writerows([list(curves), *rows])
    figure = Figure(figsize=(3.6 * len(recipes), 3.2), layout="constrained")
    panels = figure.subplots(1, len(recipes), sharey=True, squeeze=False)[0]
    for panel, recipe in zip(panels, recipes, strict=True):
        for name, width in (("bf16", 3), (f"stock {recipe}", 1.6), (f"ours {recipe}", 0.7)):
            if name in curves:
                panel.plot(curves[name], linewidth=width, label=name.split()[0])
        panel.set(title=recipe, xlabel="step")
    panels[0].set_ylabel("loss")
    panels[0].legend()
    figure.savefig(folder / "training_loss.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=("bf16", "ours"))
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for the losses and their plot")
    sizes = {"steps": 200, "width": 256, "depth": 4, "length": 128, "batch": 32}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    runs: dict[str, str | None] = {"bf16": None} if "bf16" in options.sides else {}
    for recipe in options.recipes:
        runs |= {f"{side} {recipe}": recipe for side in options.sides if side != "bf16"}
    curves, last = {}, max(1, options.steps // 10)
    for name, recipe in runs.items():
        (fp8.disable if name.startswith("stock") else fp8.enable)(device)
        with fp8.record() as calls:
            curves[name] = losses = train(options, device, recipe)
        print(
            f"{name}: loss {losses[0]:.4f} at first, {statistics.mean(losses[-last:]):.4f} over "
            f"the last {last} steps; paths: {sorted({call.path for call in calls})}",
            flush=True,
        )
    if options.out:
        save(curves, options.recipes, options.out)


if __name__ == "__main__":
    main()
