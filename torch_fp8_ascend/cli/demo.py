"""Run an FP8 GEMM and a compiled FP8 linear layer, and check both against float64."""

import contextlib

import torch

from torch_fp8_ascend import switch, targets
from torch_fp8_ascend.cli.devices import open_device
from torch_fp8_ascend.ops.record import record

_M, _N, _K = 8, 512, 1024
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max


def run(device_type: str | None) -> int:
    device = open_device(device_type)
    print(f"device: {device} ({targets.require_target(device).name})")
    torch.manual_seed(0)
    return 0 if all([_plain_call(device), _compiled_linear(device)]) else 1


def _plain_call(device: torch.device) -> bool:
    print("\ntorch._scaled_mm(a, b, scale_a, scale_b), the call that fails on stock torch_npu")
    a, b = torch.randn(_M, _K).to(_FP8), torch.randn(_N, _K).to(_FP8).t()
    scale_a, scale_b = torch.tensor(0.5), torch.tensor(0.25)
    with record() as calls:
        out = torch._scaled_mm(a.to(device), b.to(device), scale_a.to(device), scale_b.to(device))
    print(f"  dtypes:  {a.dtype} x {b.dtype} -> {out.dtype}")
    print(f"  kernels: {', '.join(f'{call.path} GEMM, tile {call.tile}' for call in calls)}")
    return _report_error(out, (a.double() * scale_a) @ (b.double() * scale_b))


def _linear(
    x: torch.Tensor, weight: torch.Tensor, weight_scale: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    data, scale = _quantize_rows(x)
    product = torch._scaled_mm(data, weight.t(), scale, weight_scale.t(), out_dtype=x.dtype)
    return (product + bias).relu()


def _quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # A power of two divides exactly, so every device quantises to the same bits.
    amax = x.abs().amax(dim=-1, keepdim=True).float().clamp(min=1e-12)
    scale = torch.exp2(torch.ceil(torch.log2(amax / _FP8_MAX)))
    return (x.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8), scale


def _compiled_linear(device: torch.device) -> bool:
    from torch_fp8_ascend.lowerings.interpreted import interpreted_inductor
    from torch_fp8_ascend.lowerings.launches import compile_and_list_launches

    print("\ntorch.compile of a linear layer: quantise by row, FP8 GEMM, bias, ReLU")
    x, bias = torch.randn(_M, _K).bfloat16(), torch.randn(_N).bfloat16()
    weight, weight_scale = _quantize_rows(torch.randn(_N, _K) / _K**0.5)
    arguments = [tensor.to(device) for tensor in (x, weight, weight_scale, bias)]
    with interpreted_inductor() if device.type == "cpu" else contextlib.nullcontext():
        switch.disable(device)
        try:
            _, before = compile_and_list_launches(_linear, *arguments)
        except RuntimeError as error:
            print(f"  stock fails: {str(error).splitlines()[0]}")
            before = []
        switch.enable(device)
        out, after = compile_and_list_launches(_linear, *arguments)
    print(f"  dtypes:  {x.dtype} -> {weight.dtype} x {weight.dtype} -> {out.dtype}")
    for title, launches in (("before", before), ("after", after)):
        print(f"  kernels {title}: {len(launches)}", *launches, sep="\n    ")
    data, scale = _quantize_rows(x)
    exact = (data.double() * scale) @ (weight.double() * weight_scale).t() + bias.double()
    return _report_error(out, exact.relu())


def _report_error(out: torch.Tensor, exact: torch.Tensor) -> bool:
    error = ((out.cpu().double() - exact).abs().max() / exact.abs().max()).item()
    limit = torch.finfo(out.dtype).eps  # half for the rounding, half for the sum
    verdict = "ok" if error <= limit else "WRONG"
    print(f"  error:   {error:.1e} of the largest float64 value (limit {limit:.1e}): {verdict}")
    return error <= limit
