"""torchao's FP8 inference on our kernels."""

import torch
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    PerRow,
    PerTensor,
    quantize_,
)

import torch_fp8_ascend as fp8


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    fp8.enable(device)
    fp8.integrate("torchao")

    x = torch.randn(2, 8, 256).to(device, torch.bfloat16)
    for granularity in (PerTensor(), PerRow()):
        model = torch.nn.Sequential(torch.nn.Linear(256, 256)).to(device, torch.bfloat16)
        config = Float8DynamicActivationFloat8WeightConfig(
            granularity=granularity, set_inductor_config=False
        )
        with torch.no_grad(), fp8.record() as calls:
            bf16 = model(x)
            quantize_(model, config)
            error = (model(x) - bf16).norm() / bf16.norm()
        paths = [call.path for call in calls]
        print(f"{type(granularity).__name__}: {error:.1%} from bf16; paths: {paths}")


if __name__ == "__main__":
    main()
