"""Keeps tensors in an NPU's private formats, such as NZ, away from the kernels.

Such a tensor reports ordinary strides while its bytes lie in another order.
"""

import torch

from torch_fp8_ascend.scaling.describe import Gemm

_ND, _NZ = 2, 29
_PLAIN_FORMATS = (0, 1, _ND, 30)  # NCHW, NHWC, ND and NCDHW: the bytes are where the strides say


def is_plain(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "npu":
        return True
    import torch_npu

    return torch_npu.get_npu_format(tensor) in _PLAIN_FORMATS


def stays_nz(weight: torch.Tensor, gemm: Gemm) -> bool:
    """Whether CANN reads it as it lies: e4m3 in MX, and all of its storage, transposed or not."""
    is_mx = gemm.span == 32 and gemm.a.dtype == gemm.b.dtype == torch.float8_e4m3fn
    if not is_mx or is_plain(weight) or 1 in weight.shape[-2:]:
        return False
    import torch_npu

    whole = torch_npu._C._tensor_construct_from_storage(weight.untyped_storage())
    is_whole = any(x.is_contiguous() and x.shape == whole.shape for x in (weight, weight.mT))
    return is_whole and torch_npu.get_npu_format(weight) == _NZ


def to_nz(weight: torch.Tensor) -> torch.Tensor:
    if not weight.is_contiguous():
        return to_nz(weight.mT.contiguous()).mT
    return torch.ops.npu.npu_format_cast(weight.clone(), _NZ)


def plain_format(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a converted copy with the same shape and strides."""
    if is_plain(tensor):
        return tensor
    import torch_npu

    # The cast refuses a transposed view and misreads a slice, so it gets the whole storage.
    whole = torch_npu._C._tensor_construct_from_storage(tensor.untyped_storage())
    converted = torch_npu.npu_format_cast(whole, _ND).view(tensor.dtype)
    return converted.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
