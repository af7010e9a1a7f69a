"""The number formats that the ops take and give."""

import torch

FP8_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
FP8_DTYPES = tuple(FP8_MAX)
FP4 = torch.float4_e2m1fn_x2  # two to a byte, with the even k in the low half
E8M0 = torch.float8_e8m0fnu
WIDE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OUTPUT_DTYPES = WIDE_DTYPES + FP8_DTYPES

# As Triton's dot_scaled names them.
FORMAT_NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", FP4: "e2m1"}

# The scale of a row of zeros. It is the smallest normal fp32, so it hides no real value.
SMALLEST_SCALE = 2.0**-126


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A one-byte format as uint8, since not every NPU can copy an FP8 dtype. Others are kept."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
