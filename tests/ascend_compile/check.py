"""`make ascend-check`: every kernel that we ship, through Huawei's compiler.

To check fewer, give a chip and some families, as in SHARES.
"""

import json
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.ascend_compile.rig import A910B, A950, CAPACITY, WORKERS, compile_all, detours, faults
from tests.processes import DOUBLE, ROOT, run

CORES = {A950: "36", A910B: "20"}
# Each share is collected by a process of its own.
SHARES = (
    (A950, "gemm", "eager_op", "grouped", "block", "dot_scaled", "layer", "cast", "gradient"),
    (A950, "core", "fusion", "block_fusion", "fallback", "unpacked", "experts", "routing"),
    (
        A910B,
        "core",
        "byte",
        "unpacked",
        "experts",
        "routing",
        "layer",
        "cast",
        "gradient",
        "prefill",
    ),
)


def shipped_jobs(share):
    chip, *families = share
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.json")
        command = DOUBLE, "-m", "tests.ascend_compile.collect", path, *families
        done = run(*command, cwd=ROOT, NPU_DOUBLE_SOC=chip, NPU_DOUBLE_CORES=CORES[chip])
        if done.returncode:
            sys.exit(f"could not collect the kernels:\n{done.stderr}")
        return json.loads(path.read_text())


def check(jobs, chip=A950):
    """Prints a row for each kernel, and gives the exit code."""
    limits = "".join(f"{f'{name.upper()}/{size}':>9}" for name, size in CAPACITY[chip].items())
    print(f"{f'KiB on {chip}':<72}{limits}")
    failed = 0
    for job, result in zip(jobs, compile_all(jobs, chip), strict=True):
        found = faults(job, result, chip)
        failed += bool(found)
        used = "".join(f"{result.get(name, 0) / 1024:9.1f}" for name in CAPACITY[chip])
        verdict = f"FAIL: {'; '.join(found)}" if found else "native FP8" if job["native"] else "ok"
        if not found and detours(result):
            verdict += ", an operand is made in UB"
        if job.get("default_for"):
            verdict += f", the default at M = {job['default_for']}"
        print(f"{job['name']:<72}{used}  {verdict}")
    print(f"ascend-check, {chip}: {len(jobs) - failed} passed, {failed} failed")
    return 1 if failed or not jobs else 0


if __name__ == "__main__":
    shares, by_chip = [sys.argv[1:]] if sys.argv[1:] else SHARES, defaultdict(list)
    with ThreadPoolExecutor(WORKERS) as pool:
        for share, jobs in zip(shares, pool.map(shipped_jobs, shares), strict=True):
            by_chip[share[0]] += jobs
    sys.exit(max([check(jobs, chip) for chip, jobs in by_chip.items()]))
