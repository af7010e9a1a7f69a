"""Test this machine's FP8 support, stock and ours, and print a report that is safe to share."""

import argparse
import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

from torch.utils._pytree import tree_map_only

from torch_fp8_ascend.cli.arguments import seconds
from torch_fp8_ascend.diagnostics import advice, probes
from torch_fp8_ascend.diagnostics.advice import anonymous
from torch_fp8_ascend.diagnostics.devices import expected_device_type
from torch_fp8_ascend.diagnostics.probes import Outcome, Row

_VERSION = 1  # of the report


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
    parser.add_argument(
        "--clear-failures", dest="clear", action="store_true", help="forget stored verdicts first"
    )


def run(
    device_type: str | None,
    as_json: bool,
    timeout: float,
    only: list[str] | None,
    clear: bool,
    jobs: int = 1,
) -> int:
    device_type = device_type or expected_device_type()
    say = (lambda text: None) if as_json else lambda text: print(anonymous(text), flush=True)
    found = probes.in_child(max(timeout, 60), probes.survey, device_type, clear)
    versions, stored = found.value or ({}, {})
    facts = advice.facts(device_type) | versions
    say("\n".join(f"{name:<26}{value or 'not found'}" for name, value in facts.items()))

    say(f"\n{'probe':<26}{'stock':<10}ours")
    rows, chosen = [], [x for x in probes.PROBES if only is None or x.name in only]
    with ThreadPoolExecutor(jobs) as threads:
        for row in threads.map(lambda probe: probes.run(probe, device_type, timeout), chosen):
            rows.append(row)
            say(_as_text(row, with_details=found.status == "ok"))

    right = all(row.ours.status == "ok" for row in rows)
    notes = advice.advise(device_type, found, rows)
    notes += [f"Stored failure of {kernel}: {cause}" for kernel, cause in stored.items()]
    say("".join(f"\n{textwrap.fill(anonymous(line), 100)}\n" for line in notes))
    say(f"Our ops are {'right' if right else 'NOT working'} on {device_type}.")
    if stored:
        say("But the stored failures keep slower paths in use. To try again: --clear-failures.")
    if as_json:
        cells = [
            {"name": x.probe.name, "stock": _cell(x.stock), "ours": _cell(x.ours)} for x in rows
        ]
        report = {"version": _VERSION, "environment": facts, "probes": cells, "advice": notes}
        report |= {"stored_failures": stored, "ok": right}
        print(json.dumps(tree_map_only(str, anonymous, report), indent=2))
    return 0 if right else 1


def _cell(outcome: Outcome | None) -> dict[str, str] | None:
    return None if outcome is None else {"status": outcome.status, "detail": outcome.detail}


def _as_text(row: Row, with_details: bool) -> str:
    lines = [f"{row.probe.name:<26}{row.stock.status if row.stock else '-':<10}{row.ours.status}"]
    for side, outcome in (("stock", row.stock), ("ours", row.ours)):
        if outcome and outcome.detail and with_details:
            lines.append(f"    {side}: {outcome.detail}")
    return "\n".join(lines)
