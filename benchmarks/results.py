"""One case's measurements, their CSV file, and the table that sums them up."""

import csv
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

MEMORY_LIMIT = 0.9  # of an elementwise kernel's bandwidth


@dataclass
class Result:
    work: str  # its row in the table
    case: str
    m: int
    ours_us: float
    stock_us: float | None  # None where stock refuses the call
    bf16_us: float | None = None
    tflops: float | None = None
    bandwidth_share: float | None = None  # of an elementwise kernel's, for the least bytes moved
    peak_memory: float | None = None  # against stock's

    @property
    def is_at_memory_limit(self) -> bool:
        return (self.bandwidth_share or 0) >= MEMORY_LIMIT

    def cells(self) -> dict[str, object]:
        return {k: round(v, 3) if isinstance(v, float) else v for k, v in asdict(self).items()}


def collect(results: Iterable[Result]) -> list[Result]:
    """Prints each as it comes."""
    kept = []
    for result in results:
        print(*(f"{k}={v}" for k, v in result.cells().items() if v is not None), flush=True)
        kept.append(result)
    return kept


def write(results: Sequence[Result], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [field.name for field in fields(Result)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(result.cells() for result in results)


def read(path: Path) -> list[Result]:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [
        Result(work, case, int(m), float(ours), *(float(x) if x else None for x in rest))
        for work, case, m, ours, *rest in rows
    ]


def _ratio(values: Sequence[float], summary: Callable[[Sequence[float]], float]) -> str:
    if not values:
        return "-"
    ratio = summary(values)
    return f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def table(results: Sequence[Result]) -> str:
    """Geometric means. Cases at the memory's limit are counted, and left out of the first two."""
    lines = [
        "| Work | Against stock | Worst | Cases | At the limit | Against bf16 | Peak memory |",
        "|---|---|---|---|---|---|---|",
    ]
    for work in dict.fromkeys(result.work for result in results):
        cases = [result for result in results if result.work == work]
        limited = sum(x.is_at_memory_limit for x in cases)
        speeds = [x.stock_us / x.ours_us for x in cases if x.stock_us and not x.is_at_memory_limit]
        against_bf16 = [x.bf16_us / x.ours_us for x in cases if x.bf16_us]
        peaks = [x.peak_memory for x in cases if x.peak_memory]
        cells = [
            _ratio(speeds, statistics.geometric_mean),
            _ratio(speeds, min),
            f"{len(cases)} | {limited}",
            _ratio(against_bf16, statistics.geometric_mean),
            _ratio(peaks, max),
        ]
        lines.append(f"| {work} | {' | '.join(cells)} |")
    return "\n".join(lines)
