"""The GEMM as an Inductor template: the eager kernel's main loop around Inductor's store."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import SymbolicGridFn, autotune_select_algorithm
from torch._inductor.utils import triton_type

from torch_fp8_ascend.kernels import mainloop
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.lowerings.template_kernel import PortableTemplate
from torch_fp8_ascend.scaling.describe import Gemm


def _jit_source(module: ModuleType) -> str:
    functions = [value.fn for value in vars(module).values() if hasattr(value, "arg_names")]
    return "".join(f"\n\n{inspect.getsource(function)}" for function in functions)


@SymbolicGridFn
def _persistent_grid(
    m: int, n: int, meta: dict[str, int], *, cdiv: Callable[..., int], min: Callable[..., int]
) -> tuple[int, int, int]:
    return min(meta["MAX_PROGRAMS"], cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"])), 1, 1


_TEMPLATE = PortableTemplate(
    name="fp8_ascend_scaled_mm",
    grid=_persistent_grid,
    source=Path(__file__).with_name("gemm.py.jinja").read_text() + _jit_source(mainloop),
)


def render_gemm(
    gemm: Gemm,
    configs: Sequence[GemmConfig],
    layout: ir.Layout,
    *,
    operands_and_scales: Sequence[ir.IRNode],
    bias: ir.IRNode | None,
    scale_result: ir.IRNode | None,
) -> ir.TensorBox:
    """The template's output. Given several configs, Inductor times them and keeps the fastest."""
    inputs = [*operands_and_scales, *(node for node in (bias, scale_result) if node is not None)]
    choices: list[Any] = []
    for config in configs:
        switches: dict[str, Any] = {
            name: f'"{value}"' if isinstance(value, str) else value  # pasted in as source text
            for name, value in config.constexprs(gemm).items()
        }
        choice = _TEMPLATE.generate(
            input_nodes=tuple(inputs),
            layout=layout,
            num_stages=config.tile.num_stages,
            num_warps=config.tile.num_warps,
            MAX_PROGRAMS=config.max_programs,
            OUT_DTYPE=triton_type(gemm.out_dtype),
            HAS_BIAS=bias is not None,
            HAS_SCALE_RESULT=scale_result is not None,
            **switches,
        )
        choices.append(choice)
    if len(choices) == 1:
        return choices[0].output_node()
    selected = autotune_select_algorithm(
        _TEMPLATE.name, choices, inputs, layout, return_multi_template=False
    )
    return selected[0] if isinstance(selected, tuple) else selected  # torch 2.11 gives no tuple
