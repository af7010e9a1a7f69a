"""Makes transformers' `save_pretrained` write a model with FP8 layers in a standard format."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch_fp8_ascend import patches
from torch_fp8_ascend.nn.checkpoint import names, standard
from torch_fp8_ascend.nn.checkpoint.publishers import OWN_CONFIG
from torch_fp8_ascend.nn.module import Fp8Module
from torch_fp8_ascend.nn.scheme import FORMAT_KEY


def install() -> None:
    """Once transformers is in use. A model with no FP8 layer is saved as before."""
    if "transformers.modeling_utils" in sys.modules:
        _install()


@functools.cache
def _install() -> None:
    patches.wrap_save_pretrained(_save)


def _save(
    stock: Callable[..., Any],
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    has_fp8 = any(isinstance(module, Fp8Module) for module in model.modules())
    # With an adapter, transformers saves that alone.
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if has_adapter or not (has_fp8 and names.is_pretrained(model)):
        return stock(model, save_directory, is_main_process, state_dict, *args, **options)
    if getattr(model, "_device_mesh", None) is not None:
        raise NotImplementedError("an FP8 model that is sharded over ranks cannot be saved")
    state = dict(model.state_dict() if state_dict is None else state_dict)
    if not any(key.endswith(FORMAT_KEY) for key in state):
        return stock(model, save_directory, is_main_process, state, *args, **options)
    config: dict[str, Any] = OWN_CONFIG
    if options.get("save_original_format", True):
        try:
            state, config = standard.export(model, state)
        except standard.NoStandardFormat as reason:
            warnings.warn(
                f"only torch_fp8_ascend can open the saved model, because {reason}", stacklevel=3
            )
    options["save_original_format"] = False  # the names are final
    with patches.saving_as(model, config):
        return stock(model, save_directory, is_main_process, state, *args, **options)
