"""Runs the benchmarks, and writes their cases, a table and a plot: python -m benchmarks"""

import argparse
import importlib
from pathlib import Path

import torch

from benchmarks import plot, results, timing

PARTS = ("scaled_mm", "blocks", "quantize", "linear", "mlp", "training", "host", "cold_start")


def report(folder: Path, machine: str) -> str:
    """Of every part that the folder holds."""
    paths = [path for part in PARTS if (path := folder / f"{part}.csv").exists()]
    found = {path.stem: results.read(path) for path in paths}
    if "scaled_mm" in found:
        plot.draw(found["scaled_mm"], machine, folder / "roofline.png")
    text = f"{machine}\n\n{results.table([x for part in found.values() for x in part])}\n"
    (folder / "table.md").write_text(text)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    options = parser.parse_args()
    machine = timing.describe_machine()
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        torch.manual_seed(0)
        found = results.collect(importlib.import_module(f"benchmarks.{part}").run())
        results.write(found, options.out / f"{part}.csv")
    print(report(options.out, machine), f"Saved in {options.out}", sep="\n")


if __name__ == "__main__":
    main()
