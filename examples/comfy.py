"""comfy-kitchen's FP8 and MXFP8 linear layers, which ComfyUI calls, on our kernels."""

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

import torch_fp8_ascend as fp8

# The layout, and the options for quantising the input.
CASES = {
    "e4m3": ("TensorCoreFP8Layout", {}),
    "e5m2 input": ("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}),
    "MXFP8": ("TensorCoreMXFP8Layout", {}),
}


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    fp8.enable(device)
    x, weight, bias = (
        torch.randn(shape).to(device, torch.bfloat16) for shape in ((32, 256), (96, 256), (96,))
    )
    bf16 = F.linear(x, weight, bias)
    for name, (layout, options) in CASES.items():
        operands = (
            QuantizedTensor.from_float(x, layout, **options),
            QuantizedTensor.from_float(weight, layout),
        )
        with fp8.record() as calls:
            error = (F.linear(*operands, bias) - bf16).norm() / bf16.norm()
        print(f"{name}: {error:.1%} from bf16; paths: {[call.path for call in calls]}")


if __name__ == "__main__":
    main()
