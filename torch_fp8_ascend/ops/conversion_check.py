"""The known-answer test of a conversion's path: casts and division, at ties and NaN."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.ops import codes
from torch_fp8_ascend.ops.conversion_execution import Conversion, plain, run
from torch_fp8_ascend.ops.layouts import moved
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.quantization import scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.paths import Path
from torch_fp8_ascend.targets.trust import Check

_MOST_PROGRAMS_CHECKED = 128


def check(device: torch.device, conversion: Conversion, path: Path[RowConfig]) -> Check:
    """Ragged edges, more blocks than programs, and bits that must equal those on the CPU."""
    config = path.config
    assert config is not None
    k = config.k - 16 if config.whole_row else config.k + 48
    probe = replace(conversion, k=k if conversion.k % 16 == 0 else k - 3)
    programs = min(config.max_programs, _MOST_PROGRAMS_CHECKED)
    bands = programs // 2 + 1 if conversion.recipe.span else programs + 1
    height = 128 if conversion.recipe is Recipe.BLOCK_128X128 else config.rows

    def compare() -> str | None:
        x, *tensors = _probe_tensors(probe, bands * height - height // 2)
        theirs = [moved(tensor, device) for tensor in tensors]
        run(path, probe, moved(x, device), theirs)
        return mismatch(theirs, plain(probe, x, *tensors[:2]))

    return Check(f"{path.name}: {probe!r} {config!r}", compare)


def _probe_tensors(probe: Conversion, m: int) -> list[torch.Tensor]:
    shape, recipe, random = (m, probe.k), probe.recipe, torch.Generator().manual_seed(0)
    scale = torch.rand(scale_shape(shape, recipe), generator=random, dtype=torch.float32) / 2 + 0.25
    scale = torch.full_like(scale, 0.75) if probe.op == "cast" else scale.to(recipe.scale_dtype)
    tensors = [torch.zeros(shape, dtype=probe.result), scale]
    if probe.op == "dequantize":
        return [torch.randint(256, shape, generator=random).byte().view(probe.source), *tensors]
    if probe.op == "quantize_with_transpose":
        tensors += [tensors[0].t().contiguous(), scale.new_zeros(scale_shape(shape[::-1], recipe))]
    return [hard_values(probe, m), *tensors]


def hard_values(probe: Conversion, m: int) -> torch.Tensor:
    """Under a scale of 0.75, the first rows divide into every tie, those of subnormals included."""
    random, ties = torch.Generator().manual_seed(0), codes.ties(probe.result, torch.device("cpu"))
    x = torch.randn((m, probe.k), generator=random, dtype=torch.float32)
    tied = x[: (m + 1) // 2]
    tied.copy_(tied.sign() * ties[torch.randint(len(ties), tied.shape, generator=random)])
    tied[:, ::32] = FP8_MAX[probe.result]
    tied *= 1 if probe.recipe is Recipe.BLOCK_1X32 else 0.75
    if probe.op == "cast":
        x[-1, :2] = torch.tensor([6e4, -6e4])
    # Under a scale that it decides for every element, a NaN would hide all the rest.
    if m > 1 and (probe.recipe is not Recipe.TENSORWISE or probe.op == "cast"):
        x[-1, -1] = torch.nan
    return x.to(probe.source)


def mismatch(results: Sequence[torch.Tensor], answers: Sequence[torch.Tensor]) -> str | None:
    for pair in zip(results, answers, strict=False):
        got, right = (codes.decode(moved(x, "cpu"), x.dtype).flatten() for x in pair)
        if (wrong := (got != right) & ~(got.isnan() & right.isnan())).any():
            example = f"{got[wrong][0]:.9g} for {right[wrong][0]:.9g}"
            return f"{int(wrong.sum())} of {len(wrong)} values are wrong, such as {example}"
    return None
