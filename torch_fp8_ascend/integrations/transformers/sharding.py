"""Tensor and expert parallelism. A layer holds its rank's part in plain buffers.

transformers shards only parameters. So until loading starts, each weight is a meta parameter, and
the placement that transformers gives it says which part to read.
"""

import dataclasses
from typing import Any

import torch

from torch_fp8_ascend.nn.checkpoint.assembly import common_scheme
from torch_fp8_ascend.nn.checkpoint.layers import Layer
from torch_fp8_ascend.nn.stacked_experts import STACKS


def show_weights(module: Any, layer: Layer) -> None:
    module._hf_quantized_needs_local_tp = True  # it takes plain tensors, and no DTensors
    for name in layer.parts:
        blank = torch.empty(module._buffers.pop(name).shape, dtype=torch.uint8, device="meta")
        module._parameters[STACKS.get(name, name)] = torch.nn.Parameter(blank, requires_grad=False)


def check_kinds(model: Any) -> None:
    settings = getattr(model.config, "distributed_config", None)
    for name in "fsdp_size", "dp_replicate_size", "pp_size":
        if (getattr(settings, name, None) or 1) > 1:
            raise NotImplementedError(f"an FP8 model takes tp_size and ep_size, but not {name}")


def take_shard(module: Any, layer: Layer) -> Layer:
    """Leaves the module with no weight, and gives what it is to read."""
    parts = dict(layer.parts)
    for name in parts:
        blank = module._parameters.pop(STACKS.get(name, name))
        for dim in {
            x.dim % blank.dim() for x in getattr(blank, "placements", ()) if hasattr(x, "dim")
        }:
            parts[name] = parts[name].shard(dim - blank.dim(), _own_indices(blank, dim))
        module._buffers[name] = None
    module._buffers.update(dict.fromkeys(module._buffers))
    scheme = common_scheme(*parts.values()) or layer.scheme
    return dataclasses.replace(layer, parts=parts, scheme=scheme)


def _own_indices(blank: Any, dim: int) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    shape = [-1 if axis == dim else 1 for axis in range(blank.dim())]
    indices = torch.arange(blank.shape[dim], device="cpu").view(shape)
    own = distribute_tensor(indices, blank.device_mesh, blank.placements, src_data_rank=None)
    return own.to_local().flatten().cpu()
