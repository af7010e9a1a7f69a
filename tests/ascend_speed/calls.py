"""The calls that are bounded, through the public API. Each gives a function and its arguments.

No kernel runs, so only shapes, strides and group offsets mean anything. A third result may give
the count of products, and the tables that one launch would have written for the next.
"""

import functools

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType

import torch_fp8_ascend as fp8
from tests import recipes
from torch_fp8_ascend import backends
from torch_fp8_ascend.runtime import selector
from torch_fp8_ascend.runtime.unfused_experts import Fp32Product
from torch_fp8_ascend.scaling.recipes import Recipe

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
QWEN3_30B = 128, 8, 2048, 768  # its experts, top_k, hidden size and intermediate size
GROUPS = 2  # with more, reading the weights from HBM would limit M = 1,100, and hide the kernel


def _empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="npu")


def _narrow(*shape, dtype=E4M3):
    return _empty(*shape, dtype=torch.uint8).view(dtype)


def _operands(m, n, k, recipe, dtype_a=E4M3):
    a, scale_a = fp8.quantize(_empty(m, k), "1x128" if recipe == "128x128" else recipe, dtype_a)
    w, scale_w = fp8.quantize(_empty(n, k), recipe)
    return a, w.t(), scale_a, scale_w.transpose(0, 1)


def quantized(m, n, k, recipe):
    return torch._scaled_mm, (*_operands(m, n, k, recipe), None, None, BF16)


def fast_accum(m, n, k, recipe):
    return torch._scaled_mm, (*_operands(m, n, k, recipe), None, None, BF16, True)


def mixed(m, n, k, _):
    return torch._scaled_mm, (*_operands(m, n, k, "rowwise", E5M2), None, None, BF16)


def grouped(m, n, k, _):
    """The groups are as even as whole tiles of 128 rows allow, and the last takes the rest."""
    ends = [m * group // GROUPS // 128 * 128 for group in range(1, GROUPS)] + [m]
    offsets = torch.tensor(ends, dtype=torch.int32).to("npu")
    scales = _empty(m, dtype=torch.float32), _empty(GROUPS, n, dtype=torch.float32)
    operands = _narrow(m, k), _narrow(GROUPS, n, k).mT
    return torch._scaled_grouped_mm, (*operands, *scales, offsets, None, None, BF16)


def mx(m, n, k, layout):
    if layout == "pairs":
        return quantized(m, n, k, "1x32")

    def scaling(rows):
        shape, swizzle = (rows, -(-k // 32)), []
        if layout == "swizzled":
            shape = (-(-rows // 128) * 128 * -(-k // 128) * 4,)
            swizzle = [SwizzleType.SWIZZLE_32_4_4.value]
        scale = _narrow(*shape, dtype=torch.float8_e8m0fnu)
        return [scale], [ScalingType.BlockWise1x32.value], swizzle

    operands = _narrow(m, k), _narrow(n, k).t()
    return torch._scaled_mm_v2, (*operands, *scaling(m), *scaling(n), None, BF16)


def mx_native(m, n, k, _):
    """The weight lies as (K, N), which is the order that the cube's MX routine reads."""
    a, _, *scales = _operands(m, n, k, "1x32")
    return torch._scaled_mm, (a, _narrow(k, n), *scales, None, None, BF16)


def weight_only(m, n, k, recipe):
    weight = fp8.quantize(_empty(n, k), recipe)
    return torch.ops.fp8_ascend.weight_only_linear, (_empty(m, k), *weight, None)


def experts(m, n, k, scheme):
    """A layer of Qwen3-30B-A3B, whatever N and K are. Every expert gets as many tokens."""
    (count, top_k, hidden, inner), (recipe, activations) = QWEN3_30B, scheme.split()
    w13, w2 = (
        fp8.quantize(_empty(count, *shape), recipe)
        for shape in ((2 * inner, hidden), (hidden, inner))
    )
    if activations == "native":  # as `fp8.nn.Experts` holds MX weights on a 950
        w13, w2 = ((_narrow(*x.mT.shape).mT, scale) for x, scale in (w13, w2))
        activations = "dynamic"
    ids = torch.arange(m * top_k, dtype=torch.int32).view(m, top_k) % count
    offs = ids.flatten().bincount(minlength=count).cumsum(0).tolist()
    call = functools.partial(fp8.fused_experts, recipe=recipe, activations=activations)
    arguments = _empty(m, hidden), *w13, *w2, _empty(m, top_k), ids.to("npu")
    return call, arguments, {"macs": m * top_k * 3 * hidden * inner, "offs": offs}


def experts_gradient(m, n, k, recipe):
    """The down projection's backward GEMM in that layer. Torch ops do the rest of the pass."""
    count, top_k, hidden, inner = QWEN3_30B
    rows, device = _empty(m * top_k, hidden, dtype=torch.float32), torch.device("npu", 0)
    offs = (torch.arange(1, count + 1) * len(rows) // count).int().to(device)
    work = Fp32Product(backends.target_for(device), device, Recipe(recipe), E4M3, True, True)
    arguments = rows, *fp8.quantize(_empty(count, hidden, inner), recipe), offs
    call = functools.partial(work.run, selector.select(work))
    return call, arguments, {"macs": len(rows) * hidden * inner}


def mlp(m, n, k, scheme):
    """Compiled: RMSNorm, a gated MLP whose hidden size is N, and the residual."""
    recipe, *order = scheme.split()
    weights = [fp8.quantize(_empty(*shape), recipe) for shape in ((n, k), (n, k), (k, n))]
    if order == ["native"]:
        weights = [(_narrow(*x.t().shape).t(), scale) for x, scale in weights]

    def layer(x, gain, gate, up, down):
        normed = recipes.rms_norm(x, gain)
        hidden = F.silu(fp8.linear(normed, *gate)) * fp8.linear(normed, *up)
        return x + fp8.linear(hidden, *down)

    torch._dynamo.reset()
    call = torch.compile(layer, fullgraph=True)
    call(*(arguments := (_empty(m, k), _empty(k), *weights)))  # compiling runs ops of its own
    return call, arguments, {"macs": 3 * m * n * k}


def quantize(m, n, k, recipe):
    return fp8.quantize, (_empty(m, k), recipe)
