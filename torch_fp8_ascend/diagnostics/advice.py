"""What `doctor` says about a machine, from the outcomes of its probes."""

import contextlib
import getpass
import os
import platform
import re

from torch_fp8_ascend.diagnostics.probes import Outcome, Row
from torch_fp8_ascend.runtime import environment

_PACKAGES = ("torch-fp8-ascend", "torch", "torch-npu", "triton", "triton-ascend")


def anonymous(text: str) -> str:
    """Cuts every path to its last part, which is enough to know a file by, and hides names."""
    home = os.path.expanduser("~")
    text = text.replace(home, "~") if len(home) > 1 else text
    text = re.sub(r"~?(?:/[^\s/'\":]+)+/", ".../", text)
    names = dict.fromkeys((platform.node(), platform.node().split(".")[0]), "HOST")
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text


def facts(device_type: str) -> dict[str, str | None]:
    settings = {k: v for k, v in os.environ.items() if k.startswith(("TORCH_FP8_", "TASK_QUEUE"))}
    return {
        "device": device_type,
        "python": f"{platform.python_version()} on {platform.machine()}",
        **{name: environment.installed(name) for name in _PACKAGES},
        **{
            name: f"{found} (tried on {tried})"
            for name, tried in environment.tried_versions.items()
            if (found := environment.installed(name))
        },
        **settings,
    }


def advise(device_type: str, found: Outcome, rows: list[Row]) -> list[str]:
    """Judged by what happened: Triton-Ascend's version numbers cannot be relied on."""
    if found.status != "ok":
        cause = f"{device_type} cannot be used ({found.detail})."
        if device_type != "npu" or "Triton" in found.detail:
            return [cause]
        return [
            f"{cause} If CANN is missing, install the toolkit and its kernels, and source its "
            "set_env.sh in this shell. `npu-smi info` must list the device."
        ]

    def stock(status: str, *functions: str) -> list[str]:
        chosen = (x for x in rows if x.probe.function in functions)
        return [x.probe.name for x in chosen if x.stock and x.stock.status == status]

    advice, kernels = [], ("copy", "cast_round_trip", "pointwise", "amax", "dot", "dot_scaled")
    if stock("error", "environment"):
        advice.append(
            "Triton cannot run even an fp32 kernel here, so our ops fall back on slow ones. "
            "On an NPU, it has no working Ascend backend: uninstall both triton and "
            "triton-ascend, then install Triton-Ascend from Huawei's index."
        )
    elif stock("error", *kernels[:-1]):
        advice.append(
            "Triton refuses FP8 types, so our kernels decode bytes. On a 910B or 910C that is "
            "as it should be. On a 950 this Triton-Ascend is too old for FP8: a newer one, from "
            "Huawei's index, is faster."
        )
    if wrong := stock("wrong", *kernels):
        advice.append(
            f"Stock Triton gives wrong numbers with no error: {', '.join(wrong)}. "
            "Our ops avoid these. Do not use them in kernels of your own."
        )
    if stock("error", "plain_call"):
        advice.append(
            "Stock torch._scaled_mm fails here: import torch_fp8_ascend before you call it."
        )
    if any(x and x.status == "timeout" for row in rows for x in (row.stock, row.ours)):
        advice.append("A probe ran out of time. If the machine is busy, raise --timeout.")
    if old := [row for row in rows if "cannot import name 'extension'" in row.ours.detail]:
        advice.append(
            "torch.compile cannot work here, with or without this package: this torch_npu needs "
            "Triton-Ascend 3.2.1 or later, and PyPI's is 3.2.0. Install it from Huawei's index."
        )
    if failed := [row.probe.name for row in rows if row.ours.status != "ok" and row not in old]:
        advice.append(
            f"Our ops failed: {', '.join(failed)}. Please send this report. Meanwhile, try "
            "TORCH_FP8_ASCEND_FORCE=bytes, or else =torch, and run doctor again."
        )
    return advice
