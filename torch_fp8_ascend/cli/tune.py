"""Time every trusted path and tile for some GEMM shapes, and save the fastest for later runs."""

import argparse
import itertools
import re
from pathlib import Path

from torch_fp8_ascend.diagnostics.devices import CommandError, open_device
from torch_fp8_ascend.diagnostics.model_shapes import read_config
from torch_fp8_ascend.diagnostics.tuner import Shape, tune
from torch_fp8_ascend.nn.scheme import ACTIVATIONS, Scheme
from torch_fp8_ascend.runtime import tuning
from torch_fp8_ascend.scaling.quantization import RECIPES

_MS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work",
        nargs="+",
        metavar="[Gx]MxNxK|CONFIG",
        help="a shape, with G groups if any; a config.json; or its folder",
    )
    parser.add_argument(
        "--m", dest="ms", nargs="+", type=int, default=_MS, help="token counts, for a model"
    )
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=RECIPES,
        help="of the weights (default: the model's, or rowwise)",
    )
    parser.add_argument(
        "--activations", choices=ACTIVATIONS, help="(default: the model's, or dynamic)"
    )
    parser.add_argument("--fast-accum", action="store_true", help="only use_fast_accum=True")


def run(
    device_type: str | None,
    work: list[str],
    ms: list[int],
    recipes: list[str] | None,
    activations: str | None,
    fast_accum: bool,
) -> int:
    from tqdm import tqdm

    cases = [case for item in work for case in _cases(item, ms, recipes, activations)]
    device = open_device(device_type)
    for shape, scheme in tqdm(dict.fromkeys(cases), unit="shape"):
        for best in tune(device, shape, scheme, fast_accum):
            tqdm.write(
                f"{'x'.join(map(str, shape))} {scheme.recipe}: {best.name}; "
                f"{best.microseconds:.1f} us, {best.gain:.2f}x the untuned choice, of "
                f"{best.tried} tried{', with fast accumulation' * best.gemm.fast_accum}"
            )
    print(f"Saved in {tuning.store(device).path}")
    return 0


def _cases(
    item: str, ms: list[int], recipes: list[str] | None, activations: str | None
) -> list[tuple[Shape, Scheme]]:
    schemes: list[Scheme] = []
    if re.fullmatch(r"(\d+[xX,]){2,3}\d+", item):
        shapes = [tuple(map(int, re.findall(r"\d+", item)))]
    elif Path(item).exists():
        layers, schemes = read_config(Path(item))
        shapes = [(m, n, k) for n, k in layers for m in ms]
    else:
        raise CommandError(
            f"{item!r} is neither a shape, such as 16x4096x4096, nor a file or folder"
        )
    if empty := [shape for shape in shapes if min(shape) < 1]:
        raise CommandError(f"M, N and K must be 1 or more, but got {empty[0]}")
    if len(shapes[0]) == 4 and activations == "weight_only":
        raise CommandError(f"A grouped GEMM such as {item} cannot be weight-only")
    schemes = [
        Scheme(recipe, activations or scheme.activations)
        for scheme in schemes or [Scheme("rowwise", "dynamic")]
        for recipe in recipes or [scheme.recipe]
    ]
    return list(itertools.product(shapes, schemes))
