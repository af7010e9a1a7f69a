"""Compiles eager calls for Hopper with no GPU, and prints the most shared memory that one takes."""

import dataclasses
import random
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.runtime import experts, gemm
from torch_fp8_ascend.runtime.launch_cache import Signature
from torch_fp8_ascend.scaling.call import bind_v1
from torch_fp8_ascend.testing.gemms import Gemms
from torch_fp8_ascend.testing.mixtures import Mixtures

MIXTURE = Mixtures(tokens=200, top_k=2, experts=3, hidden=512, intermediate=256)
shared = []


def compile_for_hopper(launch, options):
    given, signature, constants = launch.arguments, {}, {}
    for parameter in launch.kernel.params:
        value = given[parameter.name]
        is_constant = parameter.is_constexpr or value is None
        signature[parameter.name] = "constexpr" if is_constant else mangle_type(value)
        constants |= {parameter.name: value} if is_constant else {}
    source = ASTSource(launch.kernel, signature, constants)
    shared.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).metadata.shared)


if __name__ == "__main__":
    with (
        mock.patch.object(Launch, "run", compile_for_hopper),
        mock.patch.object(Signature, "remember"),
        mock.patch("torch_fp8_ascend.backends.target_for", lambda _: hopper(132)),
        mock.patch("torch_fp8_ascend.backends.require_target", lambda _: hopper(132)),
        mock.patch("torch.accelerator.device_index"),
    ):
        for changes in {}, {"recipe": "rowwise"}, {"recipe": "1x32", "activations": "weight_only"}:
            case = dataclasses.replace(MIXTURE, **changes).draw(random.Random(0))
            experts.fused_experts(hopper(132), experts.Arguments(*case.args))
            weight_only = (*case.args[:9], "weight_only", None, None)
            experts.gradients(case.args[0], experts.Arguments(*weight_only))
        for m, recipes in (4, ("rowwise",) * 2), (4096, ("1x128", "128x128")):
            case = Gemms(m, 4096, 256, recipes).draw(random.Random(0))
            gemm.scaled_mm(case.op, hopper(132), case.args, bind_v1)
    print(len(shared), max(shared))
