"""Brings Inductor's values into the layouts that the template reads."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import is_gpu
from torch._inductor.virtualized import V

from torch_fp8_ascend.ops import views
from torch_fp8_ascend.scaling.formats import FP4
from torch_fp8_ascend.scaling.layouts import Grid, is_k_major, row_strides
from torch_fp8_ascend.scaling.sizes import ALIGNMENT, contiguous_dim


def rows_by_k(
    operand: ir.IRNode, k_dim: int, k_major: bool, aligned: bool = False, as_bytes: bool = False
) -> ir.IRNode:
    """The operand as (..., rows, K). It is copied only if it cannot be made to lie as asked."""
    inner, stacked = k_dim if k_major else 1 - k_dim, len(operand.get_size()) - 2

    def in_stack(*dims: int) -> list[int]:
        return [*range(stacked), *(stacked + dim for dim in dims)]

    # Inductor drops a `.contiguous()`, and counts on a GEMM to ask for the layout that it gave.
    if not (ir.is_storage_and_layout(operand) and _is_fixed(operand)):
        operand = ir.ExternKernel.require_stride_order(operand, [*[2] * stacked, inner, 1 - inner])
    matrix = lowering.permute(operand, in_stack(1 - inner, inner))
    node = _in_memory(matrix, as_bytes or operand.get_dtype() == FP4)
    sizes, strides = (_symbolic(x[-2:]) for x in (node.get_size(), node.get_stride()))
    found = contiguous_dim(sizes, strides, preferred=1)
    if found != 1 or (aligned and k_major and not is_aligned(node)):
        node = _contiguous_copy(node)
    return node if k_major else ir.PermuteView.create(node, in_stack(1, 0))


def block_scales(
    scale: ir.IRNode, grid: Grid, k_major: bool, stacked: int = 0, words: bool = False
) -> ir.IRNode:
    """Rows first after any stack, and as bytes unless fp32."""
    if stacked and len(scale.get_size()) < 3 + (grid.layout == "pairs"):  # of a stack of one
        scale = lowering.unsqueeze(scale, 0)
    if grid.transposed:
        order = [*range(stacked), stacked + 1, stacked, stacked + 2]
        scale = lowering.permute(scale, order[: len(scale.get_size())])
    node = _in_memory(scale, as_bytes=scale.get_dtype().itemsize == 1)
    if words and not _rows_start_words(node, grid):
        return _contiguous_copy(node)
    if grid.layout == "swizzled":
        return node if node.get_layout().is_contiguous() else _contiguous_copy(node)
    strides = _symbolic(node.get_stride())[stacked:]
    lie_apart = grid.layout == "pairs" and strides[2] != 1
    misordered = k_major and not is_k_major(grid, strides[1])
    return _contiguous_copy(node) if lie_apart or misordered else node


def _rows_start_words(scales: ir.IRNode, grid: Grid) -> bool:
    """Inductor aligns every buffer's start, unless it says otherwise."""
    steps = scales.get_layout().offset, *row_strides(scales.get_stride(), grid)
    is_multiple = V.graph.sizevars.statically_known_multiple_of
    is_aligned = scales.get_name() not in V.graph.unaligned_buffers
    return is_aligned and all(is_multiple(x, 4) for x in steps)


def alike(first: ir.IRNode, second: ir.IRNode, k_major: bool = True) -> list[ir.IRNode]:
    """Two tensors of one shape, with the same strides."""
    if V.graph.sizevars.statically_known_list_equals(first.get_stride(), second.get_stride()):
        return [first, second]
    if k_major:
        return [_contiguous_copy(first), _contiguous_copy(second)]
    transposes = (_contiguous_copy(ir.PermuteView.create(x, [1, 0])) for x in (first, second))
    return [ir.PermuteView.create(x, [1, 0]) for x in transposes]


def as_sympy(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def vector(tensor: ir.IRNode) -> ir.IRNode:
    """A tensor whose elements are consecutive in memory."""
    node = _in_memory(tensor)
    return node if node.get_layout().is_contiguous() else _contiguous_copy(node)


def is_aligned(operand: ir.IRNode) -> bool:
    """Whether a (rows, K) operand is known to start each row at an aligned address."""
    if not is_gpu(operand.get_device_or_error().type):  # only there does Inductor align inputs
        return False
    stride, offset = operand.get_stride()[0], operand.get_layout().offset
    return operand.get_name() not in V.graph.unaligned_buffers and all(
        V.graph.sizevars.guard_or_false(condition)
        for condition in (
            sympy.Ge(stride, operand.get_size()[1]),
            sympy.Eq(stride % ALIGNMENT, 0),
            sympy.Eq(offset % ALIGNMENT, 0),
        )
    )


def reinterpreted(tensor: ir.IRNode, dtype: torch.dtype) -> ir.IRNode:
    storage, layout = ir.as_storage_and_layout(ir.ExternKernel.realize_input(tensor), freeze=True)
    whole: Any = ir.FallbackKernel.create(views.REINTERPRET, storage, dtype)
    view = ir.FixedLayout(layout.device, dtype, layout.size, layout.stride, layout.offset)
    return ir.ReinterpretView(data=ir.StorageBox(whole), layout=view)


def _is_fixed(tensor: ir.IRNode) -> bool:
    return isinstance(ir.as_storage_and_layout(tensor, freeze=False)[1], ir.FixedLayout)


def _in_memory(tensor: ir.IRNode, as_bytes: bool = False) -> ir.IRNode:
    if as_bytes:
        return reinterpreted(tensor, torch.uint8)
    node = ir.ExternKernel.realize_input(tensor)
    storage, layout = ir.as_storage_and_layout(node, freeze=True)
    is_ours = isinstance(storage.data, (ir.ComputedBuffer, ir.TemplateBuffer))
    if layout.device.type != "npu" or is_ours or storage.get_numel() == 1:
        return node
    # An input or a vendor op's result may be in NZ format on any run, whatever it was when traced.
    plain: Any = ir.FallbackKernel.create(views.PLAIN_FORMAT, storage)
    return ir.ReinterpretView(data=ir.StorageBox(plain), layout=layout)


def _contiguous_copy(node: ir.IRNode) -> ir.IRNode:
    copy = ir.ExternKernel.copy_input(node)
    ir.as_storage_and_layout(copy, freeze=True, want_contiguous=True)
    return ir.ExternKernel.realize_input(copy)


def _symbolic(sizes: Sequence[sympy.Expr]) -> list[Any]:
    shape_env = V.graph.sizevars.shape_env
    return [shape_env.create_symintnode(sympy.sympify(size), hint=None) for size in sizes]
