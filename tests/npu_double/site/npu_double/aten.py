"""Runs torch_npu's aten ops with CPU kernels, on the host memory behind `npu` tensors."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import npu_double
import npu_double.vendor
from npu_double import graphs

aten = torch.ops.aten

# These need no CANN kernel, or are what the tests are about, so torch_npu's own code runs.
REAL = {
    "_pin_memory",
    "_scaled_grouped_mm",
    "_scaled_grouped_mm_v2",
    "_scaled_mm",
    "_scaled_mm_v2",
    "empty",
    "empty_like",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "resize_as_",
    "set_",
}


def is_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def on_host(tensor):
    """A CPU tensor that shares the bytes of an `npu` tensor."""
    storage = tensor.untyped_storage()
    if storage.nbytes() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(shared, *view)


def matmul_backward(grad, a, b, mask):
    """torch_npu's derivative of matmul, which has no CPU kernel."""
    left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    grad = grad.reshape(*batch, left.shape[-2], right.shape[-1])
    grad_a, grad_b = (
        (grad @ right.mT).sum_to_size(left.shape),
        (left.mT @ grad).sum_to_size(right.shape),
    )
    return grad_a.view_as(a), grad_b.view_as(b)


def layer_norm(x, *args):
    """As on the chip, the statistics of a 16-bit input are fp32. The CPU's are 16-bit."""
    out, mean, rstd = aten.native_layer_norm(*widened(x, *args))
    return out.to(x.dtype), mean, rstd


def layer_norm_backward(grad, x, *args):
    grads = aten.native_layer_norm_backward(*widened(grad, x, *args))
    return tree_map_only(torch.Tensor, lambda result: result.to(x.dtype), grads)


def widened(*args):
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.itemsize == 2 else x, args)


def histc(x, *args):
    """The CPU's takes no integers."""
    return aten.histc(x if x.is_floating_point() else x.double(), *args).to(x.dtype)


def with_out_dtype(op, *args, **kwargs):
    *tensors, out_dtype = args
    return op(*widened(*tensors), **kwargs).to(out_dtype)


OWN_KERNELS = {
    **{
        op.dtype: functools.partial(with_out_dtype, op)
        for op in (aten.addmm, aten.baddbmm, aten.bmm, aten.mm)
    },
    aten.histc.default: histc,
    aten.matmul_backward.default: matmul_backward,
    aten.native_layer_norm.default: layer_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
}


def copy_ends(op, args, kwargs):
    """For a copy between the host and the device, its source and a tensor like its target."""
    if op is aten.copy_.default:
        source, target, there = args[1], args[0], args[0].device
    elif op is aten._to_copy.default:
        source, there = args[0], kwargs.get("device") or args[0].device
        like = {name: kwargs.get(name) for name in ("dtype", "memory_format")}
        target = torch.empty_like(source, device="meta", **like)
    else:
        return None
    return None if source.device.type == there.type else (source, target)


def is_plain_copy(source, target):
    """torch_npu moves these bytes with no kernel, so on any chip."""
    alike = (source.dtype, source.shape) == (target.dtype, target.shape)
    return alike and source.is_contiguous() and target.is_contiguous()


def waits_for_device(op, args, kwargs, inputs):
    if copy_ends(op, args, kwargs):
        return not (kwargs.get("non_blocking") or any(args[2:]))
    if op is aten.index.Tensor:  # only a mask makes its size depend on the data
        return any(x.dtype == torch.bool or not is_npu(x) for x in inputs[1:])
    if op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None:
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def run_on_host(op, *args, **kwargs):
    npu_double.vendor_ops.append(str(op))
    if op is aten._copy_from_and_resize.default:  # the last step of torch_npu's own CPU fallback
        source, target = args
        return target.resize_(source.shape).copy_(source)
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    dtypes = [x.dtype for x in inputs] + [kwargs.get("dtype")]
    if "no-fp8-ops" in npu_double.faults and any("float8" in str(dtype) for dtype in dtypes):
        ends = copy_ends(op, args, kwargs)
        if not (ends and is_plain_copy(*ends)):
            raise RuntimeError(f"[double] {op} does not support FP8 on this chip")
    device = kwargs.get("device") or next((x.device for x in inputs if is_npu(x)), "npu")
    originals = {id(x): x for x in inputs}
    written = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not is_npu(value):
            return value
        # An empty `out` is there to be resized, which borrowed memory cannot be.
        grows = value.numel() == 0 and any(value is out for out in tree_leaves(written))
        twin = torch.empty(0, dtype=value.dtype, device="cpu") if grows else on_host(value)
        originals[id(twin)] = value
        return twin

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        original = originals.get(id(value))
        if original is not None and original.shape == value.shape:
            return original
        if original is not None:
            result = original.resize_(value.shape)
        elif torch.device(device).type == "cpu" and not value.is_meta:
            return value
        else:
            result = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )
        if not value.is_meta:
            on_host(result).copy_(value)
        return result

    def to_meta(value):
        if isinstance(value, torch.device):
            return torch.device("meta")
        if not isinstance(value, torch.Tensor):
            return value
        twin = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        originals[id(twin)] = value
        return twin

    kernel = OWN_KERNELS.get(op, op)
    if not graphs.is_capturing():
        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        return tree_map(to_device, kernel(*host_args, **host_kwargs))
    if waits_for_device(op, args, kwargs, inputs):
        raise RuntimeError(f"[double] {op}: the host cannot wait during a capture")
    meta_args, meta_kwargs = tree_map(to_meta, (args, kwargs))
    results = tree_map(to_device, kernel(*meta_args, **meta_kwargs))
    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    targets = [to_host(x) for x in tree_leaves(results) if x is not None]
    graphs.issue(functools.partial(run_into, targets, kernel, host_args, host_kwargs))
    return results


def run_into(targets, kernel, args, kwargs):
    results = [x for x in tree_leaves(kernel(*args, **kwargs)) if x is not None]
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


def registered_ops(key):
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and name not in REAL and hasattr(aten, name):
            op = getattr(getattr(aten, name), overload or "default")
            if not op.is_view and torch.Tag.inplace_view not in op.tags:
                yield op


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one for each kernel replaced
    for op in registered_ops("PrivateUse1"):
        library.impl(op, functools.partial(run_on_host, op), "PrivateUse1", allow_override=True)
    # Some composites, such as softmax, reach for CANN from the autograd key. PyTorch's own
    # versions reach the kernels above instead. torch_npu's matmul has a real derivative.
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    for op in registered_ops("AutogradPrivateUse1"):
        has_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite)
        if has_composite and op.overloadpacket is not aten.matmul:
            kernel = functools.partial(op._op_dk, composite)
            library.impl(op, kernel, "AutogradPrivateUse1", allow_override=True)
