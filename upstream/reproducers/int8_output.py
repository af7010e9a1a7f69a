"""`torch._scaled_mm` fails when `out_dtype` is left out. Exits with 1 if it does."""

import sys

import torch
import torch_npu  # noqa: F401

a = torch.ones(16, 32).to(torch.float8_e4m3fn).to("npu")
scale = torch.tensor([0.5]).to("npu")

control = torch._scaled_mm(a, a.t(), scale, scale, out_dtype=torch.bfloat16).cpu()
print(f"out_dtype=bfloat16: {control.unique().tolist()}")
try:
    out = torch._scaled_mm(a, a.t(), scale, scale).cpu()
except RuntimeError as error:
    sys.exit(f"DEFECT: no out_dtype: {error}")

values = out.float().unique().tolist()
print(f"no out_dtype: {out.dtype} {values}")
if out.dtype != a.dtype or values != [8.0]:
    sys.exit(f"DEFECT: the CPU and CUDA give {a.dtype} [8.0]")
