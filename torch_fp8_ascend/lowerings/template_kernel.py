"""Makes the code that Inductor writes around a template acceptable to Triton-Ascend."""

from typing import Any

import sympy
from torch._inductor.select_algorithm import TritonTemplate, TritonTemplateKernel
from torch.utils._sympy.symbol import SymT, symbol_is_type

# The mask and shape of a load along one axis of the tile, in the names that our templates use.
_VECTORS: dict[tuple[str, ...], tuple[Any, Any]] = {
    ("idx_m",): ("idx_m < M", ("BLOCK_M", "1")),
    ("idx_n",): ("idx_n < N", ("1", "BLOCK_N")),
}
_SIZES = (SymT.SIZE, SymT.PRECOMPUTED_SIZE, SymT.UNBACKED_INT)


class _Kernel(TritonTemplateKernel):
    def gen_common_triton_imports(self) -> str:  # type: ignore[override]
        if self.output_node.get_device().type != "npu":
            return super().gen_common_triton_imports()
        # On Ascend the stock `libdevice` is a file of empty stubs.
        from torch_npu._inductor.codegen.triton import NPUTritonKernel

        return NPUTritonKernel.gen_common_triton_imports()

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
class PortableTemplate(TritonTemplate):
    kernel_type = _Kernel
