"""Stands gloo in for HCCL, on the host memory behind `npu` tensors."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from npu_double import graphs
from npu_double.aten import on_host

OPS = (
    "allreduce_",
    "broadcast_",
    "scatter_",
    "allgather_",
    "_allgather_base_",
    "_reduce_scatter_base_",
)


def run_on_gloo(op, *args):
    if graphs.is_capturing():  # it would run once, now, and in no replay
        raise NotImplementedError(f"[double] {op} cannot be captured")
    originals = {}

    def to_host(tensor):
        originals[id(twin := on_host(tensor))] = tensor
        return twin

    host_args = tree_map_only(torch.Tensor, to_host, args)
    return tree_map_only(torch.Tensor, lambda twin: originals[id(twin)], op(*host_args))


def new_group(stock, size, rank, ranks, backend, *args, **kwargs):
    """Every group is made here, the first one too."""
    backend = dist.Backend("cpu:gloo,npu:gloo") if "hccl" in backend else backend
    return stock(size, rank, ranks, backend, *args, **kwargs)


c10d = dist.distributed_c10d
c10d._new_process_group_helper = functools.partial(new_group, c10d._new_process_group_helper)
library = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one for each kernel replaced
    for name in OPS:
        kernel = functools.partial(run_on_gloo, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "PrivateUse1", allow_override=True)
