"""Tells peft of our layers. It needs no `integrate`, since nothing changes for other layers."""

import importlib
import warnings

from _torch_fp8_ascend_startup import after_import


def watch_for_peft() -> None:
    # peft's top module may be half imported now: its import of torch can be what imports us.
    after_import("peft.peft_model", _install)


def _install() -> None:
    try:
        importlib.import_module("torch_fp8_ascend.integrations.peft").install()
    except (ImportError, AttributeError) as error:  # another version, which must still import
        warnings.warn(f"this version of peft cannot wrap fp8.nn.Linear: {error!r}", stacklevel=2)
