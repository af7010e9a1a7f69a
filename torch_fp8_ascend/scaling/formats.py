"""The number formats that the ops take and give."""

import torch

FP8_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
FP8_DTYPES = tuple(FP8_MAX)
WIDE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OUTPUT_DTYPES = WIDE_DTYPES + FP8_DTYPES

# The scale of a row of zeros. It is the smallest normal fp32, so it hides no real value.
SMALLEST_SCALE = 2.0**-126
