"""A dynamic amax down the columns, then a transpose, gets a broken kernel. Exits with 1 if so."""

import re
import sys
from pathlib import Path

import torch
import torch_npu  # noqa: F401
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.utils import fresh_cache


def scale_columns(x: torch.Tensor) -> torch.Tensor:
    """As torchao's rowwise training does for the weight's gradient."""
    return (x / x.abs().amax(0, keepdim=True)).t().contiguous()


def undefined_indices(dynamic: bool) -> list[str]:
    """torch_npu drops a kernel that does not compile, with no message. Its source stays on disk."""
    torch.compiler.reset()
    x = torch.ones(96, 64).to("npu")
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    with fresh_cache():
        torch.compile(scale_columns)(x)
        sources = [path.read_text() for path in Path(cache_dir()).rglob("*.py")]
    used = [(name, text) for text in sources for name in re.findall(r"\b[xr]\d+_\d+\b", text)]
    names = sorted({name for name, text in used if not re.search(rf"\b{name} *=", text)})
    print(f"{'dynamic' if dynamic else 'static'} rows: undefined names {names}")
    return names


if undefined_indices(dynamic=False) + undefined_indices(dynamic=True):
    sys.exit("DEFECT: the kernel uses an index that it never defines")
