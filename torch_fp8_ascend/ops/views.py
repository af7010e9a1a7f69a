"""Two ops that compiled graphs call on a template's inputs, and that launch nothing as a rule."""

import torch

from torch_fp8_ascend.backends.ascend.nz import plain_format
from torch_fp8_ascend.ops.library import LIBRARY

# Dynamo has no guard on an NPU's format, so a graph checks it on every run.
LIBRARY.define("plain_format(Tensor(a) tensor) -> Tensor(a)")
LIBRARY.impl("plain_format", plain_format, "PrivateUse1")
LIBRARY.impl("plain_format", torch.ops.aten.alias.default, "Meta")

# Inductor hands a template the buffer behind a view, in that buffer's own type, and a kernel may
# be unable to name the type.
LIBRARY.define("reinterpret(Tensor(a) tensor, ScalarType dtype) -> Tensor(a)")
LIBRARY.impl("reinterpret", lambda x, to: plain_format(x).view(to), "CompositeExplicitAutograd")

PLAIN_FORMAT = torch.ops.fp8_ascend.plain_format.default
REINTERPRET = torch.ops.fp8_ascend.reinterpret.default
