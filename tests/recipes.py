"""Dynamic quantisation as users and libraries spell it. Each gives (data, scale) for a GEMM."""

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests.inputs import E4M3, E5M2


def magnitude(x, rowwise):
    return x.abs().amax(-1, keepdim=True) if rowwise else x.abs().max()


def multiply(x, rowwise):
    scale = 448.0 / magnitude(x, rowwise).float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-448, 448).to(E4M3), scale.reciprocal()


def divide_with_epsilon(x, rowwise):
    scale = (magnitude(x.float(), rowwise) + 1e-6) / 448
    return (x / scale.reshape(*scale.shape, *[1] * (scale.dim() == 0))).to(E4M3), scale


def max_with_indices(x, rowwise):
    amax = x.abs().max(dim=-1)[0].unsqueeze(-1) if rowwise else x.abs().amax().view(1)
    scale = torch.where(amax == 0, 1.0, amax.float() / 57344)
    return (x.float() / scale).to(E5M2), scale


def in_the_inputs_dtype(x, rowwise):
    scale = 448 / magnitude(x, rowwise).float().clamp(min=1e-4)
    return (x * scale).clamp(-448, 448).to(E4M3), 1 / scale


def torchao_training(x, rowwise):
    scale = (448.0 / magnitude(x, rowwise).double().clamp(min=1e-12)).float()
    if rowwise:
        scale = torch.exp2(torch.floor(torch.log2(scale)))
    return (x.float() * scale).clamp(-448, 448).to(E4M3), scale.reciprocal()


def float64_division(x, rowwise):
    scale = (magnitude(x, rowwise).double().clamp(min=1e-12) / 448).float()
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def torchao_inference(x, rowwise):
    dims = [-1] if rowwise else list(range(x.dim()))
    scale = (x.abs().amax(dims, keepdim=True) / 448).float()
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def vllm(x, rowwise):
    low, high = x.aminmax(dim=-1, keepdim=True) if rowwise else x.aminmax()
    scale = 448 / torch.maximum(low.abs(), high.abs()).clamp(min=1e-12)
    return (x * scale).clamp(-448, 448).to(E4M3), scale.float().reciprocal()


def our_op(x, rowwise):
    return fp8.quantize(x, "rowwise" if rowwise else "tensorwise")


SPELLINGS = (
    multiply,
    divide_with_epsilon,
    max_with_indices,
    in_the_inputs_dtype,
    torchao_training,
    float64_division,
    torchao_inference,
    our_op,
    vllm,
)


def rms_norm(x, gain):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * gain


def silu_and_multiply(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def linear(quantized, weight, weight_scale, bias=None, out_dtype=torch.bfloat16):
    """`weight` is (N, K). The result has the leading dimensions of the data."""
    data, scale = quantized
    a, scale_a = data.reshape(-1, data.shape[-1]), scale.reshape(-1, 1)
    out = torch._scaled_mm(a, weight.t(), scale_a, weight_scale, bias, None, out_dtype)
    return out.view(*data.shape[:-1], -1)


def eight_blocks(xs, weight, weight_scale):
    """As many matrices as one quantising kernel takes: four in, and four out."""
    first = xs[0] + xs[1]
    second = rms_norm(first * xs[2], 2.0)
    third = second - xs[3]
    return linear(multiply(third, rowwise=True), weight, weight_scale), first, second, third


def in_blocks(x):
    split = x.view(*x.shape[:-1], -1, 128).float()
    scale = split.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (split / scale).clamp(-448, 448).to(E4M3).view(x.shape), scale.squeeze(-1)


def as_vllm_groups(x):
    groups = x.reshape(-1, 128)
    scale = groups.abs().max(dim=-1, keepdim=True)[0].clamp(min=1e-10).float() / 448
    data = (groups / scale).clamp(-448, 448).to(E4M3)
    return data.reshape(x.shape), scale.reshape(*x.shape[:-1], -1)


def with_cublas_strides(x):
    split = x.flatten(0, -2).unflatten(1, (-1, 128))
    factor = 448 / split.abs().amax(2).float().clamp(min=1e-4)
    data = (split * factor.unsqueeze(2)).to(E4M3).view(x.shape)
    return data, (1 / factor).t().contiguous().t()


def our_block_op(x):
    return fp8.quantize(x, "1x128")


BLOCK_SPELLINGS = (in_blocks, as_vllm_groups, with_cublas_strides, our_block_op)


def block_linear(quantized, weight, weight_scale, bias=None, out_dtype=torch.bfloat16):
    """`weight` is (N, K), with a scale for each 128x128 block."""
    a, scale_a = (tensor.flatten(0, -2) for tensor in quantized)
    out = torch._scaled_mm(a, weight.t(), scale_a, weight_scale.t(), bias, None, out_dtype)
    return out.view(*quantized[0].shape[:-1], -1)
