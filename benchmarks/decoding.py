"""The 910B's path, which decodes bytes, beside a bf16 matmul: python -m benchmarks.decoding"""

import os
import statistics

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.scaled_mm import check, random_fp8, rotated_weights
from benchmarks.shapes import LAYERS


def measure(m: int, weights: list[torch.Tensor], wide: list[torch.Tensor]) -> dict[str, float]:
    (n, k), device = weights[0].shape, timing.accelerator()
    a, x = random_fp8(m, k), torch.randn(m, k, device=device).bfloat16()
    scale_a, scale_b = (torch.rand(shape, device=device) + 0.5 for shape in ((m, 1), (1, n)))

    def gemm(w: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(a, w.t(), scale_a, scale_b, out_dtype=torch.bfloat16)

    with fp8.record() as calls:
        check(gemm(weights[0]), a, weights[0], scale_a, scale_b)
    if "bytes" not in calls[0].reason:
        raise AssertionError(f"it ran {calls}")
    graphs = {
        "bf16": timing.capture(lambda w: x @ w.t(), wide),
        "ours": timing.capture(gemm, weights),
    }
    return timing.microseconds(graphs, len(weights))


def main() -> None:
    os.environ["TORCH_FP8_ASCEND_FORCE"] = "bytes"
    fp8.enable(timing.accelerator())
    speeds = []
    for model, layers in LAYERS.items():
        for layer, (n, k) in layers.items():
            weights = rotated_weights(n, k)
            wide = [
                fp8.dequantize(w, torch.ones(1, device=w.device), torch.bfloat16) for w in weights
            ]
            for m in (1, 16):
                times = measure(m, weights, wide)
                speeds.append(times["bf16"] / times["ours"])
                print(f"{model} {layer}, M={m}: {times['bf16']:.1f} / {times['ours']:.1f} us")
    mean = statistics.geometric_mean(speeds)
    print(f"Speed against bf16: {mean:.2f} (worst {min(speeds):.2f}). {timing.describe_machine()}")


if __name__ == "__main__":
    main()
