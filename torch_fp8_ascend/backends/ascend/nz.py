"""Keeps tensors in an NPU's private formats, such as NZ, away from the kernels.

Such a tensor reports ordinary strides while its bytes lie in another order.
"""

import torch

_ND = 2
_PLAIN_FORMATS = (0, 1, _ND, 30)  # NCHW, NHWC, ND and NCDHW: the bytes are where the strides say


def is_plain(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "npu":
        return True
    import torch_npu

    return torch_npu.get_npu_format(tensor) in _PLAIN_FORMATS


def plain_format(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a converted copy with the same shape and strides."""
    if is_plain(tensor):
        return tensor
    import torch_npu

    # The cast refuses a transposed view and misreads a slice, so it gets the whole storage.
    whole = torch_npu._C._tensor_construct_from_storage(tensor.untyped_storage())
    converted = torch_npu.npu_format_cast(whole, _ND).view(tensor.dtype)
    return converted.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
