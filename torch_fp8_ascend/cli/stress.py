"""Hold the ops to float64 over random calls, huge tensors, threads, long runs and ragged edges."""

import argparse
import collections
import dataclasses
import textwrap
import threading

from torch_fp8_ascend.cli.arguments import seconds
from torch_fp8_ascend.diagnostics.devices import CommandError, open_device
from torch_fp8_ascend.diagnostics.stress.common import Counts
from torch_fp8_ascend.diagnostics.stress.tasks import CHECKS, Outcome, Task, perform_all

_COUNTS = {
    "calls": "random calls",
    "variants": "kinds of kernel that the random calls are shared among",
    "leak_calls": "calls that must leak nothing",
    "rounds": "calls in each thread, and repeats of each call",
    "elements": "the size that a huge tensor exceeds",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="CHECK[:PART]",
        help=f"run only these, of {', '.join(CHECKS)}",
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument(
        "--jobs", type=int, default=4, help="processes, or 0 to stay in this one (default: 4)"
    )
    parser.add_argument(
        "--timeout", type=seconds, default=900, help="seconds for each part (default: 900)"
    )
    for field in dataclasses.fields(Counts):
        text = f"{_COUNTS[field.name]} (default: {field.default})"
        parser.add_argument(_flag(field.name), type=int, default=field.default, help=text)


def run(
    device_type: str | None,
    only: list[str] | None,
    seed: int,
    jobs: int,
    timeout: float,
    **given: int,
) -> int:
    for name, count in (given | {"jobs": jobs + 1}).items():
        if count < 1:
            raise CommandError(f"{_flag(name)} must be {int(name != 'jobs')} or more")
    counts = Counts(**given)
    chosen = list(dict.fromkeys(x for item in only or CHECKS for x in _parts(item, counts)))
    device = open_device(device_type)
    tasks = [Task(check, part, device.type, seed, counts) for check, part in chosen]
    report = _Report(tasks)
    perform_all(tasks, jobs, timeout, report.add)
    return report.close(f"on {device}, with seed {seed}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parts(item: str, counts: Counts) -> list[tuple[str, int]]:
    check, _, part = item.partition(":")
    if check not in CHECKS:
        raise CommandError(f"There is no check {check!r}. Choose from {', '.join(CHECKS)}.")
    every = range(len(CHECKS[check](counts)))
    if part and part not in map(str, every):
        raise CommandError(f"{check} has parts 0 to {every[-1]}, but got {part!r}")
    return [(check, index) for index in ([int(part)] if part else every)]


class _Report:
    """Prints each failure as it comes, and a line for each check as it ends."""

    def __init__(self, tasks: list[Task]) -> None:
        from tqdm import tqdm

        self._sizes = collections.Counter(task.check for task in tasks)
        self._outcomes: dict[str, list[Outcome]] = {check: [] for check in self._sizes}
        self._bar, self._lock = tqdm(total=len(tasks), unit="part", disable=None), threading.Lock()

    def add(self, task: Task, outcome: Outcome) -> None:
        with self._lock:
            self._bar.update()
            if outcome.failure:
                details = textwrap.indent(f"{outcome.failure}\nrepeat: {_command(task)}", "    ")
                self._say(f"FAILED {task.check}:{task.part}\n{details}")
            so_far = self._outcomes[task.check]
            so_far.append(outcome)
            if len(so_far) == self._sizes[task.check]:
                failed = sum(bool(x.failure) for x in so_far)
                self._say(
                    f"{task.check:<10}{'FAILED' if failed else 'ok':<8}"
                    f"{len(so_far) - failed} of {len(so_far)} parts, "
                    f"{sum(x.calls for x in so_far):,} calls, "
                    f"{sum(x.seconds for x in so_far):.0f} s of work"
                )

    def close(self, where: str) -> int:
        self._bar.close()
        failed = [name for name, found in self._outcomes.items() if any(x.failure for x in found)]
        print(f"Failed {where}: {', '.join(failed)}." if failed else f"All passed {where}.")
        return 1 if failed else 0

    def _say(self, text: str) -> None:
        with self._bar.external_write_mode():
            print(text, flush=True)


def _command(task: Task) -> str:
    counts = dataclasses.asdict(task.counts).items()
    changed = "".join(f" {_flag(name)} {n}" for name, n in counts if n != getattr(Counts, name))
    return (
        f"python -m torch_fp8_ascend stress --device {task.device_type} --seed {task.seed}"
        f"{changed} --only {task.check}:{task.part}"
    )
