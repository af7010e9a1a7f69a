"""Hopper's vendor GEMM: stock PyTorch's kernel, which calls cuBLASLt or CUTLASS."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_fp8_ascend.backends.hopper.tiles import LONGEST_FAST_K
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, WIDE_DTYPES, as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs
from torch_fp8_ascend.scaling.sizes import ALIGNMENT

_PRODUCTS_A_MICROSECOND, _BYTES_A_MICROSECOND = 6.5e8, 3e6
_KEYS = torch.DispatchKeySet(torch.DispatchKey.CUDA)
# Older versions have no block scales, and take rowwise ones with few types.
_IS_RECENT = [*map(int, (torch.version.cuda or "0").split("."))] >= [12, 9]
# Taken as the package is imported, which is before `enable` can replace it.
_stock: Any = torch.version.cuda and torch.library.get_kernel("aten::_scaled_mm.out", "CUDA")


def supports(request: Request) -> bool:
    """Whether it takes the call, and gives it the meaning that we do.

    It ignores `scale_result`, and a grouped call's offsets go unchecked.
    """
    gemm, memory = request.gemm, request.memory
    types = {gemm.a.dtype, gemm.b.dtype}
    if gemm.groups or torch.float8_e4m3fn not in types or not types <= {*FP8_DTYPES}:
        return False
    if not (memory.a_k_major and memory.b_k_major) or gemm.k % 16 or gemm.n % 16:
        return False
    if gemm.out_dtype not in WIDE_DTYPES or memory.long_offsets:
        return False
    if request.bias and (request.bias != gemm.out_dtype or request.bias == torch.float32):
        return False
    if gemm.recipe == "1x128 by 128x128":
        # It reads B's scales as if padded to four blocks, and is wrong with no error otherwise.
        return _IS_RECENT and gemm.m % 4 == 0 and gemm.n % 128 == 0 and gemm.k % 512 == 0
    return gemm.recipe == "tensorwise" or (gemm.recipe == "rowwise" and _IS_RECENT)


def is_default(request: Request) -> bool:
    """Whether it is faster, even with a pass of its own for the work that ours would fuse."""
    gemm = request.gemm
    loss = _template_loss(gemm) * gemm.k / _PRODUCTS_A_MICROSECOND
    saving = request.saves_pass * 2 * gemm.out_dtype.itemsize / _BYTES_A_MICROSECOND
    return _is_faster(gemm) and loss >= saving


def _template_loss(gemm: Gemm) -> float:
    """How much longer our template takes, as a share of the time at the card's usual rate."""
    if gemm.span or not gemm.fast_accum:
        return 0.6
    return 0.15 if gemm.m >= 2048 else 0.3


def _is_faster(gemm: Gemm) -> bool:
    """As measured. Its tiles are too large for a decode, most of all when they are rowwise."""
    m, n = gemm.m, gemm.n
    if gemm.span:
        return m > (64 if n > 6144 else 128)
    if gemm.recipe == "tensorwise":
        return m > (32 if n <= 5120 and not gemm.fast_accum else 64)
    if m <= 128:
        return m > 64 and n > 8192
    if gemm.fast_accum:
        return m > 256 or n > 6144
    wastes_half_a_tile = m < 384 and 0 < m % 128 <= 64
    return not wastes_half_a_tile and (m > 256 or n > 4096)


def run(gemm: Gemm, inputs: Inputs) -> tuple[torch.Tensor, list[Launch]]:
    a, b, launches = inputs.a, inputs.b, []
    if a.blocks is not None and b.blocks is not None:
        scale_a, scale_b = a.blocks, _dense(b.blocks).t()
        if scale_a.stride() != (1, gemm.m) or scale_a.data_ptr() % ALIGNMENT:
            from torch_fp8_ascend.kernels.gemm.scale_transpose import along_rows  # imports Triton

            scale_a, copy = along_rows(scale_a)
            launches.append(copy)
    else:
        assert a.scale is not None and b.scale is not None
        scale_a, scale_b = a.scale, b.scale
        if gemm.recipe == "rowwise":
            scale_a, scale_b = scale_a.view(-1, 1), scale_b.view(1, -1)
        scale_a, scale_b = _dense(scale_a), _dense(scale_b)
    out = a.data.new_empty(gemm.out_shape, dtype=gemm.out_dtype)
    bias = None if inputs.bias is None else _dense(inputs.bias.view(-1))
    operands = {"a": _dense(a.data), "b": _dense(b.data).t()}
    is_fast = gemm.fast_accum and not gemm.span and gemm.k <= LONGEST_FAST_K
    given = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, "fast": is_fast, "out": out}
    return out, [*launches, StockLaunch(_multiply, (1, 1, 1), (), **operands, **given)]


def _multiply(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, fast: bool, out: Any) -> None:
    _stock.call_boxed(_KEYS, a, b, scale_a, scale_b, bias, None, out.dtype, fast, out=out)


class StockLaunch(Launch):
    def run(self, options: Mapping[str, object]) -> None:
        self.kernel(**self.arguments)

    def replay(self, sources: Mapping[str, int]) -> Callable[..., None]:
        """Most tensors come as the kernel wants them. A view of one would cost a microsecond."""
        kernel, given = self.kernel, self.tensors()
        values = [None if name in given else x for name, x in self.arguments.items()]
        places = {name: place for place, name in enumerate(self.arguments)}
        slots = [(places[name], sources[name], _layout(x)) for name, x in given.items()]
        need_views: list[bool] = []

        def replay(tensors: list[torch.Tensor], addresses: list[int], device: int) -> None:
            if not need_views:  # every call with this signature has the same layouts
                need_views[:] = [_layout(tensors[i]) != layout for _, i, layout in slots]
            arguments = values.copy()
            for (place, source, layout), needs_view in zip(slots, need_views, strict=False):
                arguments[place] = x = tensors[source]
                if needs_view:
                    arguments[place] = x.view(layout[0]).as_strided(*layout[1:])
            kernel(*arguments)

        return replay


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned. The kernel checks even the stride of a dimension of size 1."""
    data = as_bytes(tensor).contiguous()
    data = data.clone() if data.data_ptr() % ALIGNMENT else data
    return data.view(-1).view(tensor.shape).view(tensor.dtype)
