"""Makes an Inductor template of a kernel's text, for any of our chips."""

import ast
import functools
import hashlib
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch._inductor import ir

from torch_fp8_ascend import patches
from torch_fp8_ascend.kernels.config import GemmConfig, RowConfig
from torch_fp8_ascend.lowerings.recovery import Choice

Size = Callable[..., int]
patches.template_class()  # now, so that a name which Inductor has lost shows at once


def store_output(indices: str, value: str, mask: str, shape: str) -> str:
    """Inductor's store, with any epilogue that it fuses. `generate` adds the indentation."""
    return f"STORE_OUTPUT([{indices}], {value!r}, {mask!r}, {shape})"


def generate(
    name: str,
    grid: Any,
    choice: Choice,
    config: GemmConfig | RowConfig,
    k: sympy.Expr,
    inputs: Mapping[str, ir.IRNode],
    body: str,
    functions: Iterable[Any],
    parts: Mapping[str, Any],
    head: Sequence[str] = (),
    **arguments: Any,
) -> Any:
    """One of Inductor's choices. It carries only those `functions` and `parts` that it calls.

    The lines of `head` come first, and must not depend on what an earlier kernel writes.
    """
    from torch_fp8_ascend.lowerings.inlining import carried  # imports Triton

    target = choice.work.target
    if entry := target.template_entry(config):
        body, functions = f"{entry.fn.__name__}()\n{body}", [entry, *functions]
    body = textwrap.indent("\n".join([f"# {choice.token}", *head, body]), "    ")
    body = re.sub(r"(?m)^( *)STORE_OUTPUT\((.*)\)$", _as_jinja, body)
    source = f"{{{{def_kernel(*{list(inputs)})}}}}\n{body}{carried(body, functions, parts)}\n"
    options = target.template_options(config, int(k) if sympy.sympify(k).is_number else None)
    arguments |= {key: options.pop(key) for key in ("num_stages", "num_warps")}
    triton_meta = "".join(f"{key!r}: {value!r}, " for key, value in options.items())
    return _template(name, grid, source, triton_meta).generate(
        input_nodes=tuple(inputs.values()),
        MAX_PROGRAMS=config.max_programs,
        **arguments,
    )


def _as_jinja(call: re.Match[str]) -> str:
    indices, value, mask, *shape = ast.literal_eval(call[2])
    options = f"indent_width={len(call[1])}, val_shape={tuple(map(str, shape))}"
    return f"{call[1]}{{{{store_output({tuple(indices)}, {value!r}, {mask!r}, {options})}}}}"


@functools.cache
def _template(name: str, grid: Any, source: str, triton_meta: str) -> Any:
    digest = hashlib.sha256((source + triton_meta).encode()).hexdigest()[:12]  # a name is used once
    return patches.template_class(triton_meta)(f"fp8_ascend_{name}_{digest}", grid, source)
