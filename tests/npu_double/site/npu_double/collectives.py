"""Stands gloo in for HCCL, on the host memory behind `npu` tensors."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from npu_double.aten import on_host

OPS = ("allreduce_", "broadcast_", "scatter_", "_allgather_base_", "_reduce_scatter_base_")


def run_on_gloo(op, *args):
    originals = {}

    def to_host(tensor):
        originals[id(twin := on_host(tensor))] = tensor
        return twin

    host_args = tree_map_only(torch.Tensor, to_host, args)
    return tree_map_only(torch.Tensor, lambda twin: originals[id(twin)], op(*host_args))


def init_process_group(stock, backend=None, *args, **kwargs):
    return stock("cpu:gloo,npu:gloo" if backend == "hccl" else backend, *args, **kwargs)


dist.init_process_group = functools.partial(init_process_group, dist.init_process_group)
library = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one for each kernel replaced
    for name in OPS:
        kernel = functools.partial(run_on_gloo, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "PrivateUse1", allow_override=True)
