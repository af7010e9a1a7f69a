"""Rebuilds the buffers that no checkpoint holds, such as rotary frequencies, for a meta model."""

import copy

import torch

from torch_fp8_ascend.nn.checkpoint.files import CheckpointError


def rebuild_buffers(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Each such buffer with its module and name. The model itself is not changed."""
    rebuilt = []
    for path, module in model.named_modules():
        unsaved = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if buffer.is_meta and name in module._non_persistent_buffers_set
        }
        if not unsaved:
            continue
        # Inference tensors would not count the writes to them.
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            twin = copy.deepcopy(module)
            blanks = {name: torch.empty_like(x, device="cpu") for name, x in unsaved.items()}
            twin._buffers.update(blanks)
            _initialise(model, path, twin)
        for name, blank in blanks.items():
            buffer = twin.get_buffer(name)
            if buffer.is_meta or (buffer is blank and blank._version == 0):
                raise CheckpointError(
                    f"the buffer {f'{path}.{name}'.lstrip('.')} is on the meta device, no "
                    f"checkpoint holds it, and {type(module).__name__} has no reset_parameters() "
                    f"that fills it: give it its values before loading"
                )
            rebuilt.append((module, name, buffer))
    return rebuilt


def _initialise(model: torch.nn.Module, path: str, twin: torch.nn.Module) -> None:
    """By PyTorch's convention for meta modules, and then by that of transformers."""
    if callable(reset := getattr(twin, "reset_parameters", None)):
        reset()
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        owner = model.get_submodule(".".join(parts[:depth]))
        if callable(initialise := getattr(owner, "_init_weights", None)):
            initialise(twin)
            return
