"""Test this machine's FP8 support, stock and ours, and print a report that is safe to share."""

import argparse
import importlib.util
import json
import textwrap
from collections.abc import Mapping

import torch
from torch.utils._pytree import tree_map_only

from torch_fp8_ascend.cli.arguments import seconds
from torch_fp8_ascend.diagnostics import advice, probes
from torch_fp8_ascend.diagnostics.advice import Row, anonymous
from torch_fp8_ascend.diagnostics.probes import Outcome

_REPORT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    parser.add_argument(
        "--timeout", type=seconds, default=300, help="seconds for each probe (default: 300)"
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
    facts = advice.facts(device_type) | (found.value or {})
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
    notes = advice.advise(device_type, found, rows)
    say("".join(f"\n{textwrap.fill(anonymous(line), 100)}\n" for line in notes))
    say(f"Our ops are {'right' if right else 'NOT working'} on {device_type}.")
    if as_json:
        cells = [
            {"name": x.probe.name, "stock": _cell(x.stock), "ours": _cell(x.ours)} for x in rows
        ]
        report = {
            "version": _REPORT_VERSION,
            "environment": facts,
            "probes": cells,
            "advice": notes,
        }
        print(json.dumps(tree_map_only(str, anonymous, report) | {"ok": right}, indent=2))
    return 0 if right else 1


def _cell(outcome: Outcome | None) -> Mapping[str, str] | None:
    return None if outcome is None else {"status": outcome.status, "detail": outcome.detail}


def _as_text(row: Row, with_details: bool) -> str:
    lines = [f"{row.probe.name:<26}{row.stock.status if row.stock else '-':<10}{row.ours.status}"]
    for side, outcome in (("stock", row.stock), ("ours", row.ours)):
        if outcome and outcome.detail and with_details:
            lines.append(f"    {side}: {outcome.detail}")
    return "\n".join(lines)
