"""Repeats a call's launches for later calls that differ only in their data."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from torch_fp8_ascend.kernels.launch import Launch, Repeat
from torch_fp8_ascend.ops.layouts import on_device_of
from torch_fp8_ascend.ops.npu_format import is_plain
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.targets.environment import is_interpreted
from torch_fp8_ascend.targets.plan import DESCRIPTOR_ALIGNMENT

# The kernels' arguments, and the call's that each comes from.
_ROLES = {"a": "mat_a", "b": "mat_b", "blocks_a": "scale_a", "blocks_b": "scale_b"}


def signature(call: Call[torch.Tensor], tensors: Sequence[torch.Tensor | None]) -> Hashable:
    """All that the checks, the plan and Triton's choice of binary depend on."""
    a, b = call.scaling_a, call.scaling_b
    labels = None if a.labels is None else repr((a.labels, a.swizzles, b.labels, b.swizzles))
    described = [
        x
        if x is None
        else (x.dtype, x.shape, x.stride(), x.device, x.data_ptr() % DESCRIPTOR_ALIGNMENT)
        for x in tensors
    ]
    plain = call.a.is_cuda or all(is_plain(x) for x in tensors if x is not None)
    return (
        labels,
        len(a.tensors),
        plain,
        call.out_dtype,
        call.fast_accum,
        *call.contraction_dim,
        *described,
    )


class Repeats:
    """The launches of one signature, over a call's tensors, its result, and a split's parts."""

    def __init__(self, launches: list[Repeat], buffers: list[tuple[Any, torch.dtype]]) -> None:
        self._launches, self._buffers = launches, buffers

    def __call__(self, tensors: list[Any]) -> torch.Tensor:
        first, given = tensors[0], len(tensors)
        tensors = tensors + [first.new_empty(shape, dtype=dtype) for shape, dtype in self._buffers]
        with on_device_of(first):
            for launch in self._launches:
                launch(tensors)
        return tensors[given]

    @classmethod
    def of(
        cls, call: Call[torch.Tensor], result: torch.Tensor, launches: Sequence[Launch]
    ) -> "Repeats | None":
        """None if a kernel was given a copy, which each call must then make anew."""
        buffers = [result, *(x.arguments["partials"] for x in launches[1:])]
        # By role as well as by address: this call may pass one tensor twice, and the next not.
        places = [*call.tensors, *(("out", buffer) for buffer in buffers)]
        repeats = []
        for launch in launches:
            sources = {}
            for name, tensor in launch.tensors().items():
                role = _ROLES.get(name, "out" if name == "partials" else name)
                found = [
                    index
                    for index, (given, x) in enumerate(places)
                    if given == role and x is not None and x.data_ptr() == tensor.data_ptr()
                ]
                if len(found) != 1 or tensor.numel() == 0:
                    return None
                sources[name] = found[0]
            repeats.append(Repeat(launch, sources, direct=result.is_cuda and not is_interpreted()))
        return cls(repeats, [(buffer.shape, buffer.dtype) for buffer in buffers])
