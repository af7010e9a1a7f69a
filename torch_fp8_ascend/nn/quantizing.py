"""Quantises a wide weight on its own device, on the host, or on the meta device."""

import torch

from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.scaling.quantization import scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe

E4M3 = torch.float8_e4m3fn


def quantize_weight(weight: torch.Tensor, recipe: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix or a stack in row-major e4m3, and its scales, with the same bits on every device."""
    if not (weight.is_cpu or weight.is_meta):
        return quantize(weight, recipe, E4M3)
    if weight.dim() == 2 or weight.is_meta:
        return reference.quantize(weight.contiguous(), Recipe(recipe), E4M3, native=True)
    # Matrix by matrix: one fp32 copy of a DeepSeek-V3 layer's experts would take 30 GB.
    if recipe == "tensorwise":
        scale = reference.scale_for(torch.stack(weight.aminmax()).abs().amax().float(), E4M3)
        data = [reference.cast(matrix, scale, E4M3, native=True) for matrix in weight]
        return torch.stack(data).contiguous(), scale.reshape(
            scale_shape(weight.shape, Recipe(recipe))
        )
    matrices, scales = zip(*(quantize_weight(matrix, recipe) for matrix in weight), strict=True)
    return torch.stack(matrices), torch.stack(scales)
