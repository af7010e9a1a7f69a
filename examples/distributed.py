"""torchao's FP8 training over several devices, checked against one process.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import collections
import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

import torch_fp8_ascend as fp8

BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
# Both sides cast to the same FP8 bits, so only the order of fp32 sums differs. Hopper's matrix
# unit keeps 14 bits of a sum.
TOLERANCES = {"npu": 1e-5, "cuda": 5e-3, "cpu": 1e-5}


def fp8_model(model: nn.Module, fp8_all_gather: bool = False) -> nn.Module:
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=fp8_all_gather)
    return convert_to_float8_training(copy.deepcopy(model), config=config)


def step(model: nn.Module, batches: torch.Tensor, grad: torch.Tensor) -> list[torch.Tensor]:
    """The last batch's output, and the gradients averaged over the batches."""
    for batch in batches:
        out = model(batch)
        out.backward(grad)
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    whole = [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]
    return [out.detach(), *(grad / len(batches) for grad in whole)]


def fsdp(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    sharded = fp8_model(model, fp8_all_gather=True)
    fully_shard(sharded, mesh=mesh)
    sharded.get_submodule("1").register_forward_pre_hook(
        lambda layer, _: print(f"gathered a {type(layer.weight).__name__}")
    )
    return sharded


def tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    plan = {"1": Float8ColwiseParallel(), "3": Float8RowwiseParallel()}
    return parallelize_module(fp8_model(model), mesh, plan)


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    fp8.enable(device)
    dist.init_process_group(BACKENDS[device.type])
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))

    torch.manual_seed(0)
    # No biases: torchao's parallel styles would sum their gradients from FP8 values.
    up, down = nn.Linear(64, 64 * ranks, bias=False), nn.Linear(64 * ranks, 48, bias=False)
    model = nn.Sequential(nn.LayerNorm(64), up, nn.ReLU(), down).to(device)
    batches, grad = torch.randn(ranks, 32, 64).to(device), torch.randn(32, 48).to(device)
    # FSDP gives each rank a batch, so one process runs them all, with this rank's last.
    cases = {
        "FSDP2 with FP8 all-gather": (fsdp, batches.roll(-rank - 1, 0)),
        "column- and row-parallel": (tensor_parallel, batches[:1]),
    }
    errors = []
    for name, (distribute, given) in cases.items():
        with fp8.record() as calls:
            results = step(distribute(model, mesh), given[-1:], grad)
        pairs = zip(results, step(fp8_model(model), given, grad), strict=True)
        error = torch.stack([(x - y).abs().max() / y.abs().max() for x, y in pairs]).max().item()
        errors.append(error)
        paths = dict(collections.Counter(call.path for call in calls))
        sys.stdout.write(f"rank {rank}, {name}: off by {error:.1e}; paths: {paths}\n")
    dist.destroy_process_group()
    if not all(error <= TOLERANCES[device.type] for error in errors):
        sys.exit(f"rank {rank} does not match one process")


if __name__ == "__main__":
    main()
