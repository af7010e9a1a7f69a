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

from torch_fp8_ascend.kernels import blocks, codecs, mainloop, scales

_FOLDER = Path(__file__).with_name("templates")

# The mask and shape of a load along one axis of the tile, in the names that our templates use.
_VECTORS: dict[tuple[str, ...], tuple[Any, Any]] = {
    ("idx_m",): ("(idx_m < M)", ("BLOCK_M", "1")),
    ("idx_n",): ("(idx_n < N)", ("1", "BLOCK_N")),
}
_SIZES = (SymT.SIZE, SymT.PRECOMPUTED_SIZE, SymT.UNBACKED_INT)


class _Kernel(TritonTemplateKernel):
    def gen_common_triton_imports(self) -> str:  # type: ignore[override]
        if self.output_node.get_device().type != "npu":
            return super().gen_common_triton_imports()
        # On Ascend the stock `libdevice` is a file of empty stubs.
        from torch_npu._inductor.codegen.triton import NPUTritonKernel

        return NPUTritonKernel.gen_common_triton_imports()

    def size(self, name: str | None, index: int) -> str:
        """Also gives the sizes that the grid is made from, which no one tensor need have."""
        if name == "grid":
            return texpr(self.rename_indexing(sympy.sympify(self.call_sizes[index])))
        return super().size(name, index)

    def load(self, name: str, index: sympy.Expr) -> Any:
        """Load a row or a column as a vector, and let the arithmetic broadcast it.

        Inductor would load a whole tile with a stride of 0, on which Triton-Ascend aborts.
        """
        whole_tile = self.template_mask, self.template_out_shape
        axes = tuple(s.name for s in index.free_symbols if not symbol_is_type(s, _SIZES))
        self.template_mask, self.template_out_shape = _VECTORS.get(axes, whole_tile)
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
    members = (vars(codecs) | vars(scales) | vars(blocks) | vars(mainloop)).values()
    helpers = "".join(f"\n\n{inspect.getsource(x.fn)}" for x in members if hasattr(x, "arg_names"))
    digest = hashlib.sha256(body.encode()).hexdigest()[:12]  # Inductor wants each name once
    return _Template(name=f"fp8_ascend_{name}_{digest}", grid=grid, source=body + helpers)
