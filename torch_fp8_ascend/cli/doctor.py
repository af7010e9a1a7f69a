"""Test this machine's FP8 support, stock and ours, and print a report that is safe to share."""

import argparse
import contextlib
import getpass
import importlib.util
import json
import os
import platform
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from torch_fp8_ascend.cli import probes
from torch_fp8_ascend.cli.probes import Outcome, Probe
from torch_fp8_ascend.targets import environment

_PACKAGES = ("torch-fp8-ascend", "torch", "torch-npu", "triton", "triton-ascend")
_REPORT_VERSION = 1


@dataclass
class Row:
    probe: Probe
    stock: Outcome | None
    ours: Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds for each probe (default: 300)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="PROBE",
        choices=[probe.name for probe in probes.PROBES],
        help="run only the probes with these names",
    )


def run(device_type: str | None, as_json: bool, timeout: float, only: list[str] | None) -> int:
    if device_type is None:  # an NPU that is installed but broken is what this command is for
        has_npu = importlib.util.find_spec("torch_npu") is not None
        device_type = "npu" if has_npu else "cuda" if torch.cuda.is_available() else "cpu"
    say = (lambda text: None) if as_json else lambda text: print(anonymous(text), flush=True)
    found = probes.in_child(max(timeout, 60), probes.find_versions, device_type)
    facts = _facts(device_type) | (found.value or {})
    say("\n".join(f"{name:<26}{value or 'not found'}" for name, value in facts.items()))

    say(f"\n{'probe':<26}{'stock':<10}ours")
    rows = []
    for probe in (x for x in probes.PROBES if only is None or x.name in only):
        stock = None
        if probe.has_stock:
            stock = probes.in_child(timeout, probes.run_stock, device_type, probe)
        rows.append(
            Row(probe, stock, probes.in_child(timeout, probes.run_ours, device_type, probe))
        )
        say(_as_text(rows[-1], with_details=found.status == "ok"))

    right = all(row.ours.status == "ok" for row in rows)
    advice = _advice(device_type, found, rows)
    say("".join(f"\n{textwrap.fill(anonymous(line), 100)}\n" for line in advice))
    say(f"Our ops are {'right' if right else 'NOT working'} on {device_type}.")
    if as_json:
        cells = [
            {"name": x.probe.name, "stock": _cell(x.stock), "ours": _cell(x.ours)} for x in rows
        ]
        report = {
            "version": _REPORT_VERSION,
            "environment": facts,
            "probes": cells,
            "advice": advice,
        }
        print(json.dumps(tree_map_only(str, anonymous, report) | {"ok": right}, indent=2))
    return 0 if right else 1


def anonymous(text: str) -> str:
    """Cuts every path to its last part, which is enough to know a file by."""
    home = os.path.expanduser("~")
    text = text.replace(home, "~") if len(home) > 1 else text
    text = re.sub(r"~?(?:/[^\s/'\":]+)+/", ".../", text)
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return text


def _facts(device_type: str) -> dict[str, str | None]:
    settings = {k: v for k, v in os.environ.items() if k.startswith(("TORCH_FP8_", "TASK_QUEUE"))}
    return {
        "device": device_type,
        "python": f"{platform.python_version()} on {platform.machine()}",
        **{name: environment.installed(name) for name in _PACKAGES},
        **settings,
    }


def _cell(outcome: Outcome | None) -> Mapping[str, str] | None:
    return None if outcome is None else {"status": outcome.status, "detail": outcome.detail}


def _as_text(row: Row, with_details: bool) -> str:
    lines = [f"{row.probe.name:<26}{row.stock.status if row.stock else '-':<10}{row.ours.status}"]
    for side, outcome in (("stock", row.stock), ("ours", row.ours)):
        if outcome and outcome.detail and with_details:
            lines.append(f"    {side}: {outcome.detail}")
    return "\n".join(lines)


def _advice(device_type: str, found: Outcome, rows: list[Row]) -> list[str]:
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
    if failed := [row.probe.name for row in rows if row.ours.status != "ok"]:
        advice.append(
            f"Our ops failed: {', '.join(failed)}. Please send this report. Meanwhile, try "
            "TORCH_FP8_ASCEND_FORCE=bytes, or else =torch, and run doctor again."
        )
    return advice
