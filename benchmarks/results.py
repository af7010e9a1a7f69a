"""One case's measurements, their CSV file, and the table that sums them up."""

import csv
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

MEMORY_LIMIT = 0.9  # of an elementwise kernel's bandwidth
WITHOUT = "without it"  # the peer of a technique


@dataclass
class Result:
    work: str  # with the peer, its row in the table
    peer: str
    case: str
    m: int
    peer_us: float | None  # None where the peer refuses the call
    default_us: float
    alone_us: float  # with TORCH_FP8_ASCEND_BACKEND=triton
    bf16_us: float | None = None
    tflops: float | None = None  # by default
    bandwidth_share: float | None = None  # of an elementwise kernel's, for the least bytes moved
    peak_memory: float | None = None  # against the peer's
    job: str = ""
    machine: str = ""
    source: str = ""  # a digest of the package's

    @property
    def is_at_memory_limit(self) -> bool:
        return self.peer == "stock" and (self.bandwidth_share or 0) >= MEMORY_LIMIT


def append(path: Path, results: Sequence[Result], job: str, machine: str, source: str) -> None:
    """A job's cases are written together, so that a run can stop and resume."""
    with path.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(field.name for field in fields(Result))
        for result in results:
            cells = asdict(replace(result, job=job, machine=machine, source=source)).values()
            writer.writerow(round(x, 3) if isinstance(x, float) else x for x in cells)


def read(path: Path) -> list[Result]:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    found = []
    for work, peer, case, m, *figures, job, machine, source in rows:
        cells: list[Any] = [*(float(x) if x else None for x in figures), job, machine, source]
        found.append(Result(work, peer, case, int(m), *cells))
    return found


def _ratio(values: Sequence[float], summary: Callable[[Sequence[float]], float]) -> str:
    if not values:
        return "-"
    ratio = summary(values)
    return f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def table(results: Sequence[Result]) -> str:
    """Geometric means. A case at the memory's limit counts for the worst, but not for the mean."""
    heads = ["Work", "Peer", "Default", "Worst", "Our kernels alone", "Worst", "Cases"]
    heads += "At the limit", "Against bf16", "Peak memory"
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for row in dict.fromkeys((x.work, x.peer) for x in results):
        cases, cells = [x for x in results if (x.work, x.peer) == row], [*row]
        for side in "default_us", "alone_us":
            speeds = [(x.peer_us / getattr(x, side), x) for x in cases if x.peer_us]
            counted = [speed for speed, x in speeds if not x.is_at_memory_limit]
            cells += _ratio(counted, statistics.geometric_mean), _ratio([x for x, _ in speeds], min)
        against_bf16 = [x.bf16_us / x.default_us for x in cases if x.bf16_us]
        cells += str(len(cases)), str(sum(x.is_at_memory_limit for x in cases))
        cells.append(_ratio(against_bf16, statistics.geometric_mean))
        cells.append(_ratio([x.peak_memory for x in cases if x.peak_memory], max))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def gains(results: Sequence[Result]) -> str:
    lines = ["| Technique and call | Time without it | At most |", "|---|---|---|"]
    for work in sorted({x.work for x in results}):
        ratios = [x.peer_us / x.default_us for x in results if x.work == work and x.peer_us]
        lines.append(
            f"| {work} | {_ratio(ratios, statistics.geometric_mean)} | {_ratio(ratios, max)} |"
        )
    return "\n".join(lines)
