"""The known-answer test of a GEMM path: the same kernel, on data whose result is known."""

from dataclasses import replace

import torch

from torch_fp8_ascend.kernels.config import GemmConfig, Tile
from torch_fp8_ascend.ops import codes, gemm_execution, plain_gemm
from torch_fp8_ascend.ops.layouts import moved
from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import E8M0, FP4, FP8_DTYPES
from torch_fp8_ascend.scaling.layouts import Form, Side, forms
from torch_fp8_ascend.scaling.recipes import LABELS, Recipe
from torch_fp8_ascend.scaling.sizes import cdiv
from torch_fp8_ascend.targets.paths import Path, Request
from torch_fp8_ascend.targets.target import Target
from torch_fp8_ascend.targets.trust import Check

# Sums of their products are exact even in a 14-bit accumulator, so the bound can be tight.
_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, -0.5, -1.0, -1.5, -2.0, -3.0)
_VENDOR_TILE = Tile(128, 128, 256, cost=(1.0,))
_GROUPS = 3


def eager_check(
    target: Target, device: torch.device, request: Request, path: Path[GemmConfig]
) -> Check:
    probe = probe_for(target, request, path)

    def run() -> str | None:
        call = make_call(probe)
        inputs, _ = gemm_execution.lay_out(on_device(call, device), probe.gemm, None)
        return mismatch(gemm_execution.run(path, probe.gemm, inputs), call, probe.gemm)

    return Check(key_for("eager", probe, path), run)


def key_for(mode: str, probe: Request, path: Path[GemmConfig]) -> str:
    return f"{mode} {path.name}: {probe!r} {path.config!r}"


def probe_for(target: Target, request: Request, path: Path[GemmConfig]) -> Request:
    """The same request with ragged edges, several steps along K, and more tiles than cores.

    Triton compiles anew for sizes that divide by 16, so N and K keep that property.
    """
    gemm, config = request.gemm, path.config
    tile, splits = (config.tile, config.splits) if config else (_VENDOR_TILE, 1)
    down = 1 if splits > 1 or request.memory.a_computed else 2
    groups = gemm.groups and replace(gemm.groups, count=_GROUPS)
    copies = splits * (_GROUPS if groups and groups.is_stacked("out") else 1)
    across = max(2, cdiv(target.cores + 1, down * copies))
    whole_pairs = config is not None and config.multiply == "dot_scaled"
    tail = 64 if whole_pairs else 16 if request.memory.aligned or gemm.k % 16 == 0 else 10
    steps = (5 if groups and groups.cut == "k" else 2) * splits
    m, n = down * tile.m - 3, across * tile.n - (16 if gemm.n % 16 == 0 else 5)
    n -= 32 * tile.spread  # so that narrowed tiles start between the multiples of their width
    m = 1 if request.memory.a_computed and gemm.m == 1 else m
    gemm = replace(gemm, m=m, n=n, k=steps * max(tile.k, 64) + tail, groups=groups)
    a, b = (
        replace(x, k_dim=dim, grid=_form(gemm, name, request.scale_result).grid)
        for name, x, dim in (("a", gemm.a, 1), ("b", gemm.b, 0))
    )
    return replace(request, gemm=replace(gemm, a=a, b=b, fast_accum=False), epilogue=False)


def make_call(probe: Request) -> Call[torch.Tensor]:
    """On the CPU. It is a v2 call, unless it has the `scale_result` that only v1 takes."""
    gemm, memory, random = probe.gemm, probe.memory, torch.Generator().manual_seed(0)
    stacks = [(_GROUPS,) if gemm.groups and gemm.groups.is_stacked(x) else () for x in "ab"]
    a = _operand(gemm.a.dtype, (*stacks[0], gemm.m, gemm.k), memory.a_k_contiguous, False, random)
    w = _operand(gemm.b.dtype, (*stacks[1], gemm.n, gemm.k), memory.b_k_contiguous, True, random)
    scaling_a, scaling_b = (
        _scaling(probe, name, second, random)
        for name, second in zip("ab", probe.second_levels, strict=True)
    )
    bias = None if probe.bias is None else _uniform((gemm.n,), random).to(probe.bias)
    scale_result = _uniform((1,), random) if probe.scale_result else None
    offs = None
    if gemm.groups and gemm.groups.cut:
        length = getattr(gemm, gemm.groups.cut)
        offs = torch.tensor([length // 3, length // 3, length - 2], dtype=torch.int32)
    rest = bias, scale_result, gemm.out_dtype, (), False, gemm.groups is not None, offs
    return Call(a, w.mT, scaling_a, scaling_b, *rest)


def on_device(call: Call[torch.Tensor], device: torch.device) -> Call[torch.Tensor]:
    return call.map(lambda tensor: moved(tensor, device))


def mismatch(
    result: torch.Tensor, call: Call[torch.Tensor], gemm: Gemm, slack: float = 2**-19
) -> str | None:
    """`slack` is the error allowed before rounding, as a share of the sum of the terms' sizes."""
    right = _answer(call, gemm)
    sizes = replace(call, a=_without_sign(call.a), b=_without_sign(call.b))  # the rest is positive
    error = slack * _answer(sizes, gemm)
    got = codes.decode(moved(result, "cpu"), result.dtype)
    low, high = (
        codes.decode(codes.encode(end, result.dtype), result.dtype)
        for end in (right - error, right + error)
    )
    wrong = ~torch.where(right.isnan(), got.isnan(), (low <= got) & (got <= high))
    if not wrong.any():
        return None
    example = f"{got[wrong][0]:.6g} for {right[wrong][0]:.6g}"
    return f"{int(wrong.sum())} of {wrong.numel()} results are wrong, such as {example}"


def _answer(call: Call[torch.Tensor], gemm: Gemm) -> torch.Tensor:
    return plain_gemm.unrounded(gemm, gemm_execution.lay_out(call, gemm, None)[0], torch.float64)


def _without_sign(data: torch.Tensor) -> torch.Tensor:
    if data.itemsize > 1:
        return data.abs()
    return (data.view(torch.uint8) & (0x77 if data.dtype == FP4 else 0x7F)).view(data.dtype)


def _form(gemm: Gemm, name: str, v1: bool) -> Form:
    own, other = (gemm.a, gemm.b) if name == "a" else (gemm.b, gemm.a)
    rows, swizzled = gemm.m if name == "a" else gemm.n, own.grid.layout == "swizzled"
    side = Side(name, rows, gemm.k, int(name == "a"), labelled=not v1, swizzled=swizzled)
    offered = forms(gemm.groups.place(side) if gemm.groups else side, own.recipe, other.recipe)
    return next(
        x for x in offered if (x.grid.recipe, x.grid.layout) == (own.recipe, own.grid.layout)
    )


def _uniform(shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    return torch.rand(shape, generator=random, dtype=torch.float32) * 0.375 + 0.125


def _operand(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    k_contiguous: bool,
    every_code: bool,
    random: torch.Generator,
) -> torch.Tensor:
    if dtype == FP4:
        stored = torch.randint(256, (*shape[:-1], shape[-1] // 2), generator=random).byte()
    else:
        table = torch.tensor(_VALUES).to(dtype)
        table = table.view(torch.uint8) if dtype in FP8_DTYPES else table
        stored = table[torch.randint(len(table), shape, generator=random)]
    if every_code and dtype in FP8_DTYPES:  # each alone in its row, so that subnormals show
        values = codes.decode(torch.arange(256).byte(), dtype)
        usable = (~values.isinf()).nonzero().flatten().tolist()
        for row, code in zip(range(0, shape[-2], 2), usable, strict=False):
            stored[..., row, :] = 0
            stored[..., row, row % shape[-1]] = code
    return (stored if k_contiguous else stored.mT.contiguous().mT).view(dtype)


def _scaling(
    probe: Request, name: str, second_level: bool, random: torch.Generator
) -> Scaling[torch.Tensor]:
    gemm = probe.gemm
    operand: Operand = getattr(gemm, name)
    if operand.dtype.itemsize > 1:
        return Scaling([])
    form, dtype = _form(gemm, name, probe.scale_result), operand.recipe.scale_dtype
    shape = form.shape or (1,)
    shape = (shape[0] * _GROUPS * 2,) if form.at_least else shape
    if dtype == E8M0:
        # The two ends of the range, which cancel. A weight's scales must stand alone.
        least = 122 if gemm.a.dtype.itemsize > 1 else 244 if name == "a" else 0
        scale = torch.randint(least, least + 4, shape, generator=random).byte()
    else:
        scale = _uniform(shape, random).to(dtype)
    if form.grid.transposed:  # contiguous along K, as a transposed weight's are
        last = len(shape) - 1 - (form.grid.layout == "pairs")
        scale = scale.transpose(last - 1, last).contiguous().transpose(last - 1, last)
    tensors = [scale.view(dtype), *([_uniform((1,), random)] if second_level else [])]
    if probe.scale_result:
        return Scaling(tensors)
    labels = [LABELS[x] for x in (operand.recipe, Recipe.TENSORWISE)][: len(tensors)]
    return Scaling(tensors, labels, [int(form.grid.layout == "swizzled")])
