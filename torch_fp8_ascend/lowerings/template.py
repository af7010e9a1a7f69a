"""Builds Inductor templates around the eager kernels' own functions, for any of our chips."""

import functools
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sympy
from torch._inductor.codegen.triton import texpr
from torch._inductor.select_algorithm import TritonTemplate, TritonTemplateKernel
from torch.utils._sympy.symbol import SymT, symbol_is_type

from torch_fp8_ascend.kernels import blocks, codecs, hints, mainloop, scales, schedule

_FOLDER = Path(__file__).with_name("templates")

_SIZES = (SymT.SIZE, SymT.PRECOMPUTED_SIZE, SymT.UNBACKED_INT)


class _Kernel(TritonTemplateKernel):
    def gen_common_triton_imports(self) -> str:  # type: ignore[override]
        if self.output_node.get_device().type != "npu":
            return super().gen_common_triton_imports()
        # On Ascend the stock `libdevice` is a file of empty stubs.
        from torch_npu._inductor.codegen.triton import NPUTritonKernel

        return NPUTritonKernel.gen_common_triton_imports()

    def jit_lines(self) -> str:
        """A template has no way to ask for an overlapped launch, though Inductor can make one."""
        lines: str = super().jit_lines()
        if str(self.meta["OVERLAP"]) == "None":
            return lines
        return lines.replace("triton_meta={", "triton_meta={'launch_pdl': True, ", 1)

    def set_subgraph_body(self, body_name: str) -> Any:
        """Inductor writes a derived index once a kernel, but a tail's store needs its own."""
        for tree in self.range_trees:
            tree.cache_clear()
        return super().set_subgraph_body(body_name)

    def size(self, name: str | None, index: int) -> str:
        """Also gives the sizes that the grid is made from, which no one tensor need have."""
        if name == "grid":
            return texpr(self.rename_indexing(sympy.sympify(self.call_sizes[index])))
        return super().size(name, index)

    def load(self, name: str, index: sympy.Expr) -> Any:
        """Load a row or a column as a vector, and let the arithmetic broadcast it.

        Inductor would load a whole tile with a stride of 0, on which Triton-Ascend aborts.
        """
        whole_tile: Any = self.template_mask, self.template_out_shape
        axes = tuple(s.name for s in index.free_symbols if not symbol_is_type(s, _SIZES))
        if axes in (("idx_m",), ("idx_n",)):
            height, width = whole_tile[1]
            row: Any = "(idx_n < N)", ("1", width)
            column: Any = "(idx_m < M)", (height, "1")
            self.template_mask, self.template_out_shape = column if axes == ("idx_m",) else row
        try:
            return super().load(name, index)
        finally:
            self.template_mask, self.template_out_shape = whole_tile


# Based on PyTorch's class on every device: torch_npu's subclass emits a fused store twice.
class _Template(TritonTemplate):
    kernel_type = _Kernel


def build_template(
    name: str, grid: Any, variables: Mapping[str, object], macros: Mapping[str, str]
) -> TritonTemplate:
    """The template `name`, with Jinja variables set and macros defined ahead of its text."""
    head = [f"{{%- set {key} = {value!r} -%}}" for key, value in variables.items()]
    head += [f"{{%- macro {key}() %}}{text}{{%- endmacro -%}}" for key, text in macros.items()]
    files = [(_FOLDER / f"{stem}.py.jinja").read_text() for stem in ("finish", name)]
    return _template_for(name, grid, "".join(head + files))


@functools.cache
def _template_for(name: str, grid: Any, body: str) -> TritonTemplate:
    modules = hints, codecs, scales, blocks, schedule, mainloop
    members = {name: x for module in modules for name, x in vars(module).items()}.values()
    helpers = "".join(f"\n\n{inspect.getsource(x.fn)}" for x in members if hasattr(x, "arg_names"))
    digest = hashlib.sha256(body.encode()).hexdigest()[:12]  # Inductor wants each name once
    return _Template(name=f"fp8_ascend_{name}_{digest}", grid=grid, source=body + helpers)
