"""Lets transformers' `from_pretrained` load FP8 checkpoints as our layers."""

import functools
import warnings

from torch_fp8_ascend import patches
from torch_fp8_ascend.nn.checkpoint import saving


@functools.cache
def install() -> None:
    import transformers

    try:
        from torch_fp8_ascend.integrations.transformers import hooks

        patches.hook_into_from_pretrained(hooks.around, hooks.choose_quantizer, hooks.load_weights)
    except (AttributeError, ImportError, KeyError) as error:
        warnings.warn(
            f"torch_fp8_ascend leaves from_pretrained as it is, because transformers "
            f"{transformers.__version__} lacks a hook that it needs: {error!r}",
            stacklevel=3,
        )
    saving.install()
