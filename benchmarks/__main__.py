"""Runs the benchmarks, and writes their cases, a table and a plot: python -m benchmarks"""

import argparse
import importlib
import os
import re
import sys
import time
from pathlib import Path

from benchmarks import plot, results, timing, workers

PARTS = (
    *("scaled_mm", "blocks", "mx", "decoding", "experts", "quantize", "linear", "mlp", "training"),
    *("decoder_layer", "techniques", "host", "cold_start"),
)
_ON_A_QUIET_HOST = ("host", "cold_start")


def report(folder: Path) -> str:
    found = sorted(results.read(folder / "cases.csv"), key=_place)
    machines = "; ".join(sorted({x.machine for x in found}))
    if any(x.case == plot.CASE and x.job.startswith("scaled_mm") for x in found):
        plot.draw(found, machines, folder / "roofline.png")
    techniques = [x for x in found if x.peer == results.WITHOUT]
    tables = (
        results.table([x for x in found if x.peer != results.WITHOUT]),
        results.gains(techniques),
    )
    text = "\n\n".join([machines, *tables]) + "\n"
    (folder / "table.md").write_text(text)
    return text


def _place(result: results.Result) -> tuple[int, int, str]:
    return PARTS.index(result.job.split()[0]), result.m, result.work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", default="", help="a pattern for their names, such as Qwen3-4B")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--workers", type=int, default=1, help="on a GPU, to compile side by side")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    path, stamp = options.out / "cases.csv", timing.stamp()
    earlier = results.read(path) if path.exists() else []
    if any((x.machine, x.source) != stamp for x in earlier):
        sys.exit(f"{path} is from another machine or other code. Choose another --out.")
    done, failed = {x.job for x in earlier}, []
    for is_quiet in False, True:
        jobs = {
            f"{part} {name}": job
            for part in options.only
            if (part in _ON_A_QUIET_HOST) == is_quiet
            for name, job in importlib.import_module(f"benchmarks.{part}").jobs().items()
        }
        jobs = {k: x for k, x in jobs.items() if k not in done and re.search(options.jobs, k)}
        for name, found in workers.run(jobs, 1 if is_quiet else options.workers):
            results.append(path, found, name, *stamp)
            failed += [name] * (not found)
            print(f"{time.strftime('%X')} {name}: {len(found)} cases", flush=True)
    print(report(options.out), f"Saved in {options.out}", sep="\n")
    if failed:
        sys.exit(f"These jobs failed, and the same command tries them again: {', '.join(failed)}")


if __name__ == "__main__":
    main()
