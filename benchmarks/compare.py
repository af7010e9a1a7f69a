"""This checkout beside another, or beside itself less one trick: python -m benchmarks.compare

Each side is a process, and they take turns at every case. A ratio above 1 means that the other side
takes longer.
"""

import argparse
import collections
import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import hopper_tricks, rival, timing

ROOT, ROUNDS = Path(__file__).parents[1], 5


class Side(NamedTuple):
    name: str
    checkout: Path
    rows: str  # a pattern
    trick: tuple[str, ...] = ()

    def start(self, caches: str) -> Any:
        environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        environment["TORCHINDUCTOR_CACHE_DIR"] = f"{caches}/{self.name}"
        environment["TRITON_CACHE_DIR"] = f"{caches}/triton"
        environment["PYTHONPATH"] = f"{self.checkout}:{os.environ.get('PYTHONPATH', '')}"
        command = sys.executable, rival.__file__, *self.trick
        return subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, text=True, bufsize=1)


def ask(processes: list[Any], line: object = "") -> list[float]:
    for process in processes:
        print(line, file=process.stdin)
    return [float(process.stdout.readline()) for process in processes]


def compile_ahead(sides: list[Side], rows: list[str], caches: str, workers: int) -> None:
    def run(side: Side, numbers: list[int]) -> None:
        side.start(caches).communicate("".join(f"{number}\n" for number in numbers))

    with ThreadPoolExecutor(workers) as pool:
        for side in sides:
            numbers = [i for i, row in enumerate(rows) if re.search(side.rows, row)]
            shares = min(workers // 2, len(numbers) // 20) or 1
            for share in range(shares):
                pool.submit(run, side, numbers[share::shares])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", type=Path, nargs="*", default=[], help="other checkouts")
    parser.add_argument("--without", nargs="*", choices=hopper_tricks.ROWS, default=[])
    parser.add_argument("--rows", default="", help="a pattern for the rows to time")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="to compile with")
    parser.add_argument("--csv", type=Path, default=Path("compare.csv"))
    options = parser.parse_args()
    sides = [Side("ours", ROOT, options.rows)]
    sides += [Side(x.name, x.resolve(), options.rows) for x in options.base]
    for trick in options.without:
        rows = f"(?=.*(?:{options.rows}))(?:.*(?:{hopper_tricks.ROWS[trick]}))"
        sides.append(Side(f"no {trick}", ROOT, rows, (trick,)))
    cases, ratios = list(rival.cases()), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as caches, options.csv.open("w", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(("row", "case", "side", "ours_us", "side_us"))
        compile_ahead(sides, [row for row, *_ in cases], caches, options.workers)
        processes = {side: side.start(caches) for side in sides}
        for number, (row, _, arguments) in enumerate(cases):
            if len(running := [side for side in sides if re.search(side.rows, row)]) < 2:
                continue
            ask([processes[side] for side in running], number)
            # The host's time only ever gains from what else the machine does.
            count = 4 * ROUNDS if row == rival.HOST else ROUNDS
            summary: Any = min if row == rival.HOST else statistics.median
            rounds = [[ask([processes[side]])[0] for side in running] for _ in range(count)]
            ours, *others = map(summary, zip(*rounds, strict=True))
            for side, time in zip(running[1:], others, strict=True):
                ratios[side.name, row].append(time / ours)
                table.writerow((row, arguments, side.name, f"{ours:.2f}", f"{time:.2f}"))
        for process in processes.values():
            process.communicate()
    for (name, row), found in sorted(ratios.items()):
        mean = statistics.geometric_mean(found)
        print(f"{name:<16}{row:<36}{mean:.3f}, least {min(found):.3f}, {len(found)} cases")
    print(timing.describe_machine())


if __name__ == "__main__":
    main()
