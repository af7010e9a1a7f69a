"""FP8 inference on real models: a linear layer, conversion, and checkpoints."""

from torch_fp8_ascend.nn.checkpoint.load import load_checkpoint
from torch_fp8_ascend.nn.conversion import convert
from torch_fp8_ascend.nn.linear import Linear

__all__ = ["Linear", "convert", "load_checkpoint"]
