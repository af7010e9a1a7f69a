"""Run doctor, a short stress test and a short benchmark, and write a file that is safe to share."""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import TextIO

from torch_fp8_ascend.cli import doctor, stress
from torch_fp8_ascend.cli.arguments import seconds
from torch_fp8_ascend.diagnostics.advice import anonymous
from torch_fp8_ascend.diagnostics.benchmark import measure, rates
from torch_fp8_ascend.diagnostics.benchmark.calls import SIZE, WORKS
from torch_fp8_ascend.diagnostics.devices import CommandError, expected_device_type
from torch_fp8_ascend.diagnostics.probes import in_child

_VERSION = 1  # of the file
_JOBS = 4
# Every seventh kind of random call meets most recipes and forms. `huge` would take 10 GB.
_STRESS_PARTS = [*(f"random:{x}" for x in range(0, 128, 7)), "repeats:0", "threads:0", "leaks:0"]
_STRESS_PARTS += ["experts:3", "experts:8"]  # 128-block weights, with FP8 inputs and without
_STRESS_COUNTS = {"calls": 1280, "leak_calls": 10_000, "rounds": 20}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("fp8-report.md"),
        metavar="FILE",
        help="a new file (default: fp8-report.md)",
    )
    parser.add_argument("--only", nargs="+", choices=_STEPS, help="run only these steps")
    parser.add_argument(
        "--timeout", type=seconds, default=300, help="seconds for each part (default: 300)"
    )


def run(device_type: str | None, output: Path, only: list[str] | None, timeout: float) -> int:
    try:
        file = output.open("x", encoding="utf-8")
    except OSError as error:
        raise CommandError(
            f"Cannot create {output}: {error.strerror}. Name a new file with --output."
        ) from error
    device_type, failed = device_type or expected_device_type(), []
    with file, contextlib.redirect_stdout(_Shared(sys.stdout, file)):
        print(f"# torch_fp8_ascend report, version {_VERSION}")
        for name in (name for name in _STEPS if only is None or name in only):
            print(f"\n## {name}\n\n```")
            try:
                code = _STEPS[name](device_type, timeout)
            except CommandError as error:
                code = 1
                print(error)
            failed += [name] * code
            print("```")
        print(f"\nFailed: {', '.join(failed)}." if failed else "\nEvery step passed.")
    print(f"Wrote {output}. It holds no user name, host name or home path.")
    return 1 if failed else 0


class _Shared(io.TextIOBase):
    """Writes at once, so that a run which is cut short still leaves what it found."""

    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            print(anonymous(text), end="", file=stream, flush=True)
        return len(text)


def _doctor(device_type: str, timeout: float) -> int:
    return doctor.run(device_type, False, timeout, only=None, clear=False, jobs=_JOBS)


def _stress(device_type: str, timeout: float) -> int:
    return stress.run(device_type, _STRESS_PARTS, 0, _JOBS, timeout, **_STRESS_COUNTS)


def _speed(device_type: str, timeout: float) -> int:
    with tempfile.TemporaryDirectory() as cache:
        found = in_child(timeout, measure.chip, device_type, cache)
        if found.status != "ok":
            raise CommandError(f"Nothing could be timed. {found.status}: {found.detail}")
        chip, measured = found.value, {}
        model = rates.model_of(chip)
        print(f"{chip.name}, {chip.cores} cores. {_caveat(chip, model)}\n")
        print(f"{'microseconds':<20}{'ours':>10}{'vendor':>10}{'bf16':>10}{'bound':>10}  our path")
        for name in WORKS:
            found = in_child(timeout, measure.work, device_type, cache, name)
            if found.status != "ok":
                print(f"{name:<20}{found.status}: {found.detail}")
                continue
            times = measured[name] = found.value
            figures = times.ours, times.vendor, times.bf16, model and model.bound(name, times)
            cells = "".join(f"{f'{x:.1f}' if x else '-':>10}" for x in figures)
            print(f"{name:<20}{cells}  {times.path}")
    if model:
        print()
        for row in [("rate", "assumed", "seen", "finding"), *model.verdicts(measured)]:
            print("{:<18}{:<22}{:<30}{}".format(*row))
    return 0 if len(measured) == len(WORKS) else 1


def _caveat(chip: measure.Chip, model: rates.Model | None) -> str:
    if chip.is_interpreted:
        return "THESE TIMES MEAN NOTHING: the kernels ran in Triton's interpreter, on tiny shapes."
    shapes = f"N = K = {SIZE}, and so is M, except that a decode has 16 rows.\n"
    if model is None:
        return f"{shapes}There are no bounds for this chip."
    scaled = f" Bounds are scaled from {model.cores} cores." * (model.cores != chip.cores)
    return f"{shapes}A call that left the path that was modelled has no bound.{scaled}"


_STEPS = {"doctor": _doctor, "stress": _stress, "speed": _speed}
