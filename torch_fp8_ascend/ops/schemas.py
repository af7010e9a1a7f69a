"""The aten ops that we serve, and how to read their arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torch_fp8_ascend.scaling.call import Call, bind_grouped_v1, bind_grouped_v2, bind_v1, bind_v2

BINDERS: dict[OpOverload, Callable[..., Call[Any]]] = {
    torch.ops.aten._scaled_mm.default: bind_v1,
    torch.ops.aten._scaled_mm_v2.default: bind_v2,
    torch.ops.aten._scaled_grouped_mm.default: bind_grouped_v1,
    torch.ops.aten._scaled_grouped_mm_v2.default: bind_grouped_v2,
}
# These take the same positional arguments.
OUT_OVERLOADS = {op: op.overloadpacket.out for op in BINDERS if hasattr(op.overloadpacket, "out")}


def with_out_dtype(op: OpOverload, args: Sequence[Any], out_dtype: torch.dtype) -> list[Any]:
    """A call's positional arguments, with `out_dtype` spelled out."""
    parameters = op._schema.arguments
    complete = [*args, *(parameter.default_value for parameter in parameters[len(args) :])]
    complete[[parameter.name for parameter in parameters].index("out_dtype")] = out_dtype
    return complete
