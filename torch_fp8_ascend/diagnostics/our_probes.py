"""`doctor`'s probes of our ops, self-checks included. Each raises if a result is wrong."""

import random
from dataclasses import replace

import torch

from torch_fp8_ascend import patches
from torch_fp8_ascend.testing.buffers import BARE, Style
from torch_fp8_ascend.testing.conversions import Conversions
from torch_fp8_ascend.testing.formats import E4M3, FP4, FP32, Expected, assert_matches
from torch_fp8_ascend.testing.gemms import Gemms

_GEMM = Gemms(16, 16, 32, out=FP32)
_MX = replace(_GEMM, k=64, recipes=("1x32", "1x32"), layouts=("pairs", "pairs"))
_PLAIN = replace(_GEMM, recipes=("tensorwise",) * 2, out=E4M3, styles=(BARE, BARE), style_rest=BARE)
_GEMMS = {
    "large": replace(_GEMM, m=528, n=272, k=144),
    "split_sum": replace(_GEMM, m=3, k=8192),
    "block_scales": replace(_GEMM, n=256, k=256, recipes=("1x128", "128x128")),
    "fp4": replace(_MX, layouts=("swizzled", "swizzled"), dtypes=(FP4, FP4)),
    "grouped": replace(_GEMM, m=24, form="m", groups=2, ends=(7, 24)),
}
_CONVERSIONS = {
    "tensor": Conversions("cast", "tensorwise", 1, 257, FP32),
    "copy": Conversions("dequantize", "tensorwise", 2, 257, FP32, style=Style("neither")),
    "cast_round_trip": Conversions("cast", "tensorwise", 2, 257, FP32, hard=True),
    "pointwise": Conversions("dequantize", "rowwise", 2, 257, FP32),
    "amax": Conversions("quantize", "rowwise", 1, 257, FP32),
}
OURS_ALONE = (*_GEMMS, "compiled", "task_queue")  # stock has nothing like these


def drawn(name: str, device: torch.device, *dtypes: torch.dtype) -> None:
    """A probe that has no function of its own."""
    if name in _CONVERSIONS:
        calls: Conversions | Gemms = replace(_CONVERSIONS[name], narrow=dtypes[0])
    elif name in _GEMMS:
        calls = _GEMMS[name]
    else:
        calls = replace(_GEMM if name == "dot" else _MX, dtypes=(dtypes[0], dtypes[-1]))
    case = calls.draw(random.Random(0), "coarse").on(device)
    case.check(case())


def environment(device: torch.device) -> None:
    """Getting here shows that the ops are enabled on a chip that we serve."""
    doubled = torch.full((1,), 2.0, dtype=FP32, device=device) * 2
    assert_matches(doubled, Expected(torch.tensor([4.0]).numpy(), 0.0, FP32))


def plain_call(device: torch.device) -> None:
    """With no `out_dtype`."""
    case = _PLAIN.draw(random.Random(0), "coarse").on(device)
    case.check([torch._scaled_mm(*case.args[:4])])


def compiled(device: torch.device) -> None:
    case = replace(_GEMM, m=24, n=32, k=64, form="layer").draw(random.Random(0)).on(device)
    with patches.inductor_on(device):
        case.check([torch.compile(case.op, fullgraph=True)(*case.args)])


def task_queue(device: torch.device) -> None:
    """Each op reads what one of the other kind has just written, and nothing waits in between."""
    case, rounds = _GEMM.draw(random.Random(0), "coarse").on(device), 50
    a, b, scale_a, *rest = case.args
    total = torch.zeros(16, 16, device=device)
    for turn in range(rounds):
        scales = scale_a * 2.0 ** (turn % 2)
        total = total + torch._scaled_mm(a, b, scales, *rest)
    (once,), times = case.right, 1.5 * rounds
    assert_matches(total, Expected(once.value * times, once.error * times * rounds, FP32))
