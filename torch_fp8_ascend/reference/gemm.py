"""The GEMM in plain torch ops."""

import itertools

import torch

from torch_fp8_ascend.reference import codecs
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, round_up


def unrounded(gemm: Gemm, inputs: Inputs) -> torch.Tensor:
    """The result in fp32. With `offs`, this waits for the device to read them."""
    count, cut = (gemm.groups.count, gemm.groups.cut) if gemm.groups else (1, None)
    sizes = {"m": gemm.m, "n": gemm.n, "k": gemm.k}
    ends = [0] * (count + 1)
    if cut and inputs.offs is not None and gemm.m and gemm.n:
        ends = [
            min(end, sizes[cut]) for end in itertools.accumulate([0, *inputs.offs.tolist()], max)
        ]
    out = torch.zeros(gemm.out_shape, dtype=torch.float32, device=inputs.a.data.device)
    padded_start = 0
    for group, (start, stop) in enumerate(itertools.pairwise(ends)):
        m, n, k = (slice(start, stop) if name == cut else slice(0, sizes[name]) for name in "mnk")
        target = (out[group] if out.dim() == 3 else out)[m, n]
        if k.stop > k.start and target.numel():
            x, w = (
                _Part(tensors, operand, group, rows, k, padded_start, cut == "k")
                for tensors, operand, rows in ((inputs.a, gemm.a, m), (inputs.b, gemm.b, n))
            )
            target += _product(x, w, gemm.span)
        if inputs.bias is not None and gemm.n:
            target += _own(inputs.bias, gemm.n, group)[n]
        padded_start += round_up(stop - start, 4 * gemm.span if cut == "k" and gemm.span else 128)
    return out if inputs.scale_result is None else out * inputs.scale_result.reshape(())


class _Part:
    """One group's share of an operand: its values, its scale, and the factors of its blocks."""

    def __init__(
        self,
        tensors: Tensors,
        operand: Operand,
        group: int,
        rows: slice,
        k: slice,
        padded_start: int,
        cut_along_k: bool,
    ) -> None:
        data, blocks, recipe = tensors.data, tensors.blocks, operand.recipe
        stacked = data.dim() == 3
        self.values = codecs.decode((data[group] if stacked else data)[rows], operand.dtype)[:, k]
        self.scale, self.factors, self.first_k = None, [], k.start
        if tensors.scale is not None:
            per_row = recipe is Recipe.ROWWISE
            scale = _own(tensors.scale, data.shape[-2] if per_row else 1, group)
            self.scale = scale[rows] if per_row else scale
        if blocks is None:
            return
        blocks = blocks[group] if stacked else blocks
        if operand.grid.layout == "swizzled":  # each group has its own, padded
            height, width = len(self.values), cdiv(k.stop - k.start, recipe.span)
            before = padded_start * round_up(width, 4)
            if cut_along_k:
                before = round_up(height, 128) * padded_start // recipe.span
            grid = codecs.plain_grid(
                blocks.flatten()[0 if stacked else before :], "swizzled", height, width
            )
            self.first_k = 0
        else:
            square = recipe is Recipe.BLOCK_128X128
            grid = (blocks.repeat_interleave(128, 0) if square else blocks).flatten(1)[rows]
        self.factors = codecs.factors(grid, recipe.scale_dtype)


def _own(tensor: torch.Tensor, size: int, group: int) -> torch.Tensor:
    """A group's vector, of a tensor that has one for each group or one for all."""
    vectors = tensor.reshape(-1, size)
    return vectors[group % len(vectors)]


def _product(x: _Part, w: _Part, span: int) -> torch.Tensor:
    first, k = w.first_k, w.values.shape[1]
    total = x.values.new_zeros(len(x.values), len(w.values))
    step = torch.empty_like(total)
    for block in range(first // span, cdiv(first + k, span)) if span else [0]:
        part = slice(max(block * span - first, 0), (block + 1) * span - first if span else k)
        torch.mm(x.values[:, part], w.values[:, part].t(), out=step)  # `out` keeps autocast away
        for left, right in itertools.zip_longest(x.factors, w.factors[::-1]):
            step *= right[:, block] if left is None else left[:, block, None] * right[:, block]
        total += step
    if x.scale is not None:
        total *= x.scale[:, None]
    return total if w.scale is None else total * w.scale
