"""Run an FP8 GEMM and a compiled FP8 linear layer, and check both against float64."""

from torch_fp8_ascend import backends
from torch_fp8_ascend.diagnostics import demo
from torch_fp8_ascend.diagnostics.devices import open_device

_STEPS = {
    "torch._scaled_mm(a, b, scale_a, scale_b), which fails on stock torch_npu": demo.plain_call,
    "torch.compile of a linear layer: quantise by row, FP8 GEMM, bias, ReLU": demo.compiled_linear,
}


def run(device_type: str | None) -> int:
    device, right = open_device(device_type), True
    print(f"device: {device} ({backends.require_target(device).name})")
    for title, step in _STEPS.items():
        print(f"\n{title}")
        shown = step(device)
        print("  dtypes: {} x {} -> {}".format(*shown.dtypes))
        for name, kernels in shown.kernels.items():
            print(f"  {name}: {len(kernels)}", *kernels, sep="\n    ")
        verdict = "ok" if shown.is_right else "WRONG"
        print(f"  error: {shown.error:.1e} of the largest float64 value: {verdict}")
        right &= shown.is_right
    return 0 if right else 1
