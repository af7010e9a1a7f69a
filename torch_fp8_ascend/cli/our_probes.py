"""The same work through our ops, self-checks included. A probe raises if a result is wrong."""

import contextlib

import torch

from torch_fp8_ascend.cli.probe_data import (
    MX_ONE,
    SIDE,
    WrongResult,
    expect,
    matrices,
    values,
    vector,
)
from torch_fp8_ascend.ops.layouts import moved
from torch_fp8_ascend.ops.quantize import dequantize, quantize
from torch_fp8_ascend.scaling.formats import E8M0, FP4, FP8_MAX

E4M3, FP32 = torch.float8_e4m3fn, torch.float32


def _scale(device: torch.device, value: float) -> torch.Tensor:
    return torch.full((1,), value, dtype=FP32, device=device)


def _powers(*shape: int) -> torch.Tensor:
    return 2.0 ** torch.randint(-1, 2, shape)


def _product(device: torch.device, *tensors: torch.Tensor) -> torch.Tensor:
    a, b, scale_a, scale_b = (moved(tensor, device) for tensor in tensors)
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=FP32)


def environment(device: torch.device) -> None:
    """Getting here shows that the ops are enabled on a chip that we serve."""
    expect(_scale(device, 2.0) * 2, torch.tensor(4))


def tensor(device: torch.device, dtype: torch.dtype) -> None:
    expect(
        torch.ops.fp8_ascend.cast(vector(FP32).to(device), _scale(device, 0.5), dtype),
        vector(FP32) * 2,
    )


def copy(device: torch.device, dtype: torch.dtype) -> None:
    x = vector(dtype)
    expect(dequantize(moved(x, device)[::2], _scale(device, 2.0), FP32), x.float()[::2] * 2)


def cast_round_trip(device: torch.device, dtype: torch.dtype) -> None:
    x, half = vector(FP32) * 1.1, _scale(device, 0.5)
    data = torch.ops.fp8_ascend.cast(x.to(device), half, dtype)
    expect(dequantize(data, half, FP32), x.to(dtype))


def pointwise(device: torch.device, dtype: torch.dtype) -> None:
    x = vector(dtype)
    expect(dequantize(moved(x, device), _scale(device, 0.5), FP32), x.float() / 2)


def amax(device: torch.device, dtype: torch.dtype) -> None:
    x = vector(FP32)
    expect(quantize(x.to(device), "rowwise", dtype)[1], x.abs().max() / FP8_MAX[dtype])


def dot(
    device: torch.device, *dtypes: torch.dtype, m: int = SIDE, n: int = SIDE, k: int = 32
) -> None:
    (a, b), scales = matrices(k, *dtypes, m=m, n=n), (_powers(m, 1), _powers(1, n))
    expect(_product(device, a, b, *scales), (a.double() * scales[0]) @ (b.double() * scales[1]))


def dot_scaled(device: torch.device, dtype: torch.dtype) -> None:
    (a, b), scale = matrices(64, dtype, dtype), _powers(SIDE, 1, 2)
    spread = scale.flatten(1).repeat_interleave(32, 1)
    result = _product(device, a, b, scale.to(E8M0), scale.to(E8M0).transpose(0, 1))
    expect(result, (a.double() * spread) @ (b.double() * spread.t()))


def plain_call(device: torch.device) -> None:
    a, b = matrices(32, E4M3, E4M3)
    scales = _scale(device, 0.5), _scale(device, 0.25)
    result = torch._scaled_mm(moved(a, device), moved(b, device), *scales)
    if result.dtype != E4M3:
        raise WrongResult(f"the result is {result.dtype}")
    expect(result, (a.float() @ b.float() / 8).to(E4M3))


def large(device: torch.device) -> None:
    dot(device, E4M3, E4M3, m=528, n=272, k=144)


def split_sum(device: torch.device) -> None:
    dot(device, E4M3, E4M3, m=3, k=8192)


def block_scales(device: torch.device) -> None:
    (a, b), scales = matrices(256, E4M3, E4M3, n=256), (_powers(SIDE, 2), _powers(2, 2))
    left = a.double() * scales[0].repeat_interleave(128, 1)
    right = b.double() * scales[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
    expect(_product(device, a, b, *scales), left @ right)


def fp4(device: torch.device) -> None:
    twos_and_halves = torch.full((SIDE, 32), 0x41, dtype=torch.uint8).view(FP4)
    scale = torch.full((512,), MX_ONE + 1, dtype=torch.uint8).view(E8M0)
    result = _product(device, twos_and_halves, twos_and_halves.t(), scale, scale)
    expect(result, torch.tensor(32 * (2**2 + 0.5**2) * 4))


def grouped(device: torch.device) -> None:
    a, w, scales = values(E4M3, 24, 32), values(E4M3, 2, SIDE, 32), (_powers(24), _powers(2, SIDE))
    tensors = a, w.mT, *scales, torch.tensor([7, 24], dtype=torch.int32)
    each = (a.double() * scales[0][:, None]) @ (w.double() * scales[1][..., None]).mT
    result = torch.ops.aten._scaled_grouped_mm(*(moved(x, device) for x in tensors), out_dtype=FP32)
    expect(result, torch.cat([each[0, :7], each[1, 7:]]))


def compiled(device: torch.device) -> None:
    from torch_fp8_ascend.lowerings.interpreted import interpreted_inductor

    def layer(x: torch.Tensor, b: torch.Tensor, scale_b: torch.Tensor) -> torch.Tensor:
        data, scale = quantize(x, "rowwise")
        return torch._scaled_mm(data, b, scale, scale_b, out_dtype=FP32).relu()

    # A largest value of 3.5 makes the scale a power of two.
    x, b, scale_b = values(FP32, 24, 64), values(E4M3, 32, 64).t(), _powers(1, 32)
    x[:, 0] = 3.5
    with interpreted_inductor() if device.type == "cpu" else contextlib.nullcontext():
        result = torch.compile(layer, fullgraph=True)(*(moved(t, device) for t in (x, b, scale_b)))
    expect(result, (x.double() @ b.double() * scale_b).relu())


def task_queue(device: torch.device) -> None:
    """Each op reads what one of the other kind has just written, and nothing waits in between."""
    a, b = matrices(32, E4M3, E4M3)
    operands, scale_a, scale_b = (
        (moved(a, device), moved(b, device)),
        _scale(device, 0),
        _scale(device, 2),
    )
    total, rounds = torch.zeros(SIDE, SIDE, device=device), 50
    for _ in range(rounds):
        scale_a = scale_a + 1
        total = total + torch._scaled_mm(*operands, scale_a, scale_b, out_dtype=FP32)
    expect(total, a.double() @ b.double() * rounds * (rounds + 1))
