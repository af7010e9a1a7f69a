"""Reads how a call's scales lie over its operands."""

import enum
from collections.abc import Sequence

import torch

from torch_fp8_ascend.scaling.call import Scaling
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_dtype, one_of
from torch_fp8_ascend.scaling.sizes import cdiv, holds, require_shape, round_up, same_shape

Shape = tuple[int, ...]


class Recipe(enum.Enum):
    """The block of an operand that shares one scale, in the order of torch's ScalingType."""

    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    BLOCK_1X16 = "1x16"
    BLOCK_1X32 = "1x32"
    BLOCK_1X128 = "1x128"
    BLOCK_128X128 = "128x128"


SERVED = (Recipe.TENSORWISE, Recipe.ROWWISE)
_BY_LABEL = dict(enumerate(Recipe))


def read_labels(side: str, scaling: Scaling[torch.Tensor]) -> list[Recipe]:
    """The recipes that a v2 call names for one operand."""
    labels = scaling.labels or ()
    if not labels or len(labels) != len(scaling.tensors):
        raise ScaledMMError(
            f"scale_{side} and recipe_{side} must have the same length, 1 or more, "
            f"but got {len(scaling.tensors)} and {len(labels)}"
        )
    if any(label not in _BY_LABEL for label in labels):
        raise ScaledMMError(
            f"recipe_{side} must hold ScalingType values, 0 to 5, but got {list(labels)}"
        )
    return [_BY_LABEL[label] for label in labels]


def read_recipe(side: str, scaling: Scaling[torch.Tensor], rows: int, k_dim: int) -> Recipe:
    """Tensorwise or rowwise, by shape alone: torch_npu's users label per-row scales TensorWise.

    Swizzles are ignored for these two, as on CUDA and in torch_npu.
    """
    if len(scaling.tensors) != 1:
        raise ScaledMMError(
            f"scale_{side} must be one tensor for tensorwise or rowwise scaling, "
            f"but got {len(scaling.tensors)}"
        )
    along_product = (rows, 1) if side == "a" else (1, rows)
    along_operand = (rows, 1) if k_dim == 1 else (1, rows)
    per_row: list[Shape] = [along_product, along_operand, (rows,)]
    return tensor_or_rows(f"scale_{side}", scaling.tensors[0], per_row)


def tensor_or_rows(name: str, scale: torch.Tensor, per_row: Sequence[Shape]) -> Recipe:
    check_dtype(name, scale.dtype, (torch.float32,))
    if is_single(scale):
        return Recipe.TENSORWISE
    if require_shape(scale.shape, per_row):
        return Recipe.ROWWISE
    raise ScaledMMError(
        f"{name} must have one element (tensorwise) or shape {one_of(per_row)} (rowwise), "
        f"but got shape {tuple(scale.shape)}"
    )


def is_single(scale: torch.Tensor) -> bool:
    return scale.dim() <= 2 and holds(scale.numel() == 1)


def is_blockwise_v1(scale_a: torch.Tensor, scale_b: torch.Tensor, m: int, n: int, k: int) -> bool:
    """Whether unlabelled scales have the dtypes and shapes of a block recipe."""
    if scale_a.dtype != scale_b.dtype:
        return False
    if scale_a.dtype == torch.float32:
        steps = cdiv(k, 128), round_up(cdiv(k, 128), 4)
        shapes_a: list[Shape] = [(m, steps[0]), *((cdiv(m, 128), step) for step in steps)]
        shapes_b: list[Shape] = [(steps[0], n), *((step, cdiv(n, 128)) for step in steps)]
        return _has_shape(scale_a, shapes_a) and _has_shape(scale_b, shapes_b)
    if scale_a.dtype == torch.float8_e8m0fnu:
        columns = round_up(cdiv(k, 32), 4)
        swizzled = all(
            holds(scale.numel() == round_up(rows, 128) * columns)
            for scale, rows in ((scale_a, m), (scale_b, n))
        )
        pairs = cdiv(k, 64)
        return swizzled or same_shape((*scale_a.shape, *scale_b.shape), (m, pairs, 2, pairs, n, 2))
    return False


def _has_shape(scale: torch.Tensor, shapes: Sequence[Shape]) -> bool:
    return any(same_shape(scale.shape, shape) for shape in shapes)
