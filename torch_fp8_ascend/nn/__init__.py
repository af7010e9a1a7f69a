"""FP8 inference on real models: linear layers, experts, conversion, and checkpoints."""

from torch_fp8_ascend.nn.checkpoint.load import load_checkpoint
from torch_fp8_ascend.nn.conversion import convert
from torch_fp8_ascend.nn.experts import Experts
from torch_fp8_ascend.nn.linear import Linear

__all__ = ["Experts", "Linear", "convert", "load_checkpoint"]
