"""Time every trusted path and tile for some GEMM shapes, and save the fastest for later runs."""

import argparse
import itertools
import re
from pathlib import Path

from torch_fp8_ascend.diagnostics.devices import CommandError, open_device
from torch_fp8_ascend.diagnostics.model_shapes import read_config
from torch_fp8_ascend.diagnostics.tuner import Shape, tune
from torch_fp8_ascend.runtime import tuning
from torch_fp8_ascend.scaling.quantization import RECIPES

_MS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work", nargs="+", metavar="MxNxK|CONFIG", help="a shape, a config.json, or its folder"
    )
    parser.add_argument(
        "--m", dest="ms", nargs="+", type=int, default=_MS, help="token counts, for a model"
    )
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=RECIPES,
        help="of the weights (default: rowwise, or 128x128 for a model that has those scales)",
    )
    parser.add_argument("--fast-accum", action="store_true", help="as use_fast_accum=True")


def run(
    device_type: str | None,
    work: list[str],
    ms: list[int],
    recipes: list[str] | None,
    fast_accum: bool,
) -> int:
    from tqdm import tqdm

    cases = list(dict.fromkeys(case for item in work for case in _cases(item, ms, recipes)))
    device = open_device(device_type)
    for shape, recipe in tqdm(cases, unit="shape"):
        best = tune(device, shape, recipe, fast_accum)
        tqdm.write(
            f"{'x'.join(map(str, shape))} {recipe}: {best.name}; {best.microseconds:.1f} us, "
            f"{best.gain:.2f}x the untuned choice, of {best.tried} tried"
        )
    print(f"Saved in {tuning.store(device).path}")
    return 0


def _cases(item: str, ms: list[int], recipes: list[str] | None) -> list[tuple[Shape, str]]:
    has_blocks = False
    if match := re.fullmatch(r"(\d+)[xX,](\d+)[xX,](\d+)", item):
        shapes = [(int(match[1]), int(match[2]), int(match[3]))]
    elif Path(item).exists():
        layers, has_blocks = read_config(Path(item))
        shapes = [(m, n, k) for n, k in layers for m in ms]
    else:
        raise CommandError(
            f"{item!r} is neither a shape, such as 16x4096x4096, nor a file or folder"
        )
    if empty := [shape for shape in shapes if min(shape) < 1]:
        raise CommandError(f"M, N and K must be 1 or more, but got {empty[0]}")
    return list(itertools.product(shapes, recipes or ["128x128" if has_blocks else "rowwise"]))
