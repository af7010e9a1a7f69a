"""Brings Inductor's values into the layouts that the template reads."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import is_gpu
from torch._inductor.virtualized import V

from torch_fp8_ascend.scaling.formats import FP4
from torch_fp8_ascend.scaling.layouts import Grid, is_k_contiguous
from torch_fp8_ascend.scaling.sizes import contiguous_dim
from torch_fp8_ascend.targets.plan import DESCRIPTOR_ALIGNMENT


def rows_by_k(operand: ir.IRNode, k_dim: int, as_bytes: bool = False) -> tuple[ir.IRNode, bool]:
    """The operand as (rows, K) with one dimension contiguous, and whether that one is K."""
    as_bytes = as_bytes or operand.get_dtype() == FP4
    node = _in_memory(lowering.permute(operand, [1 - k_dim, k_dim]), as_bytes)
    inner = contiguous_dim(_symbolic(node.get_size()), _symbolic(node.get_stride()), preferred=1)
    if inner is None:
        return _contiguous_copy(node), True
    return node, inner == 1


def block_scales(scale: ir.IRNode, grid: Grid) -> ir.IRNode:
    """Rows first, and as bytes unless fp32."""
    if grid.transposed:
        scale = lowering.permute(scale, [1, 0, 2][: len(scale.get_size())])
    node = _in_memory(scale, as_bytes=scale.get_dtype().itemsize == 1)
    if grid.layout == "swizzled":
        return node if node.get_layout().is_contiguous() else _contiguous_copy(node)
    return _contiguous_copy(node) if grid.layout == "pairs" and node.get_stride()[2] != 1 else node


def has_k_contiguous_scales(blocks: ir.IRNode | None, grid: Grid) -> bool:
    return blocks is not None and is_k_contiguous(grid, _symbolic(blocks.get_stride())[:2][-1])


def contiguous_rows(matrix: ir.TensorBox) -> ir.IRNode:
    node, k_contiguous = rows_by_k(matrix, k_dim=1)
    return node if k_contiguous else _contiguous_copy(node)


def as_sympy(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def vector(tensor: ir.IRNode) -> ir.IRNode:
    """A tensor whose elements are consecutive in memory."""
    node = _in_memory(tensor)
    return node if node.get_layout().is_contiguous() else _contiguous_copy(node)


def is_aligned(operand: ir.IRNode) -> bool:
    """Whether a (rows, K) operand suits a tensor descriptor. A dynamic stride gains a guard."""
    if not is_gpu(operand.get_device_or_error().type):  # only there does Inductor align inputs
        return False
    stride, offset = operand.get_stride()[0], operand.get_layout().offset
    return operand.get_name() not in V.graph.unaligned_buffers and all(
        V.graph.sizevars.guard_or_false(condition)
        for condition in (
            sympy.Ge(stride, operand.get_size()[1]),
            sympy.Eq(stride % DESCRIPTOR_ALIGNMENT, 0),
            sympy.Eq(offset % DESCRIPTOR_ALIGNMENT, 0),
        )
    )


def reinterpreted(tensor: ir.IRNode, dtype: torch.dtype) -> ir.IRNode:
    storage, layout = ir.as_storage_and_layout(ir.ExternKernel.realize_input(tensor), freeze=True)
    whole: Any = ir.FallbackKernel.create(torch.ops.fp8_ascend.reinterpret.default, storage, dtype)
    view = ir.FixedLayout(layout.device, dtype, layout.size, layout.stride, layout.offset)
    return ir.ReinterpretView(data=ir.StorageBox(whole), layout=view)


def _in_memory(tensor: ir.IRNode, as_bytes: bool = False) -> ir.IRNode:
    if as_bytes:
        return reinterpreted(tensor, torch.uint8)
    node = ir.ExternKernel.realize_input(tensor)
    storage, layout = ir.as_storage_and_layout(node, freeze=True)
    is_ours = isinstance(storage.data, (ir.ComputedBuffer, ir.TemplateBuffer))
    if layout.device.type != "npu" or is_ours or storage.get_numel() == 1:
        return node
    # An input or a vendor op's result may be in NZ format on any run, whatever it was when traced.
    plain: Any = ir.FallbackKernel.create(torch.ops.fp8_ascend.plain_format.default, storage)
    return ir.ReinterpretView(data=ir.StorageBox(plain), layout=layout)


def _contiguous_copy(node: ir.IRNode) -> ir.IRNode:
    copy = ir.ExternKernel.copy_input(node)
    ir.as_storage_and_layout(copy, freeze=True, want_contiguous=True)
    return ir.ExternKernel.realize_input(copy)


def _symbolic(sizes: Sequence[sympy.Expr]) -> list[Any]:
    shape_env = V.graph.sizevars.shape_env
    return [shape_env.create_symintnode(sympy.sympify(size), hint=None) for size in sizes]
