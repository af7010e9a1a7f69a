"""`make ascend-check`: every kernel that we ship, through Huawei's compiler for the 950.

Arguments name the families to check, if not all.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.ascend_compile.rig import CAPACITY, WORKERS, compile_all, faults
from tests.processes import DOUBLE, ROOT

# Each share is collected by a process of its own.
SHARES = (("gemm", "eager_op", "block", "grouped"), ("fusion", "block_fusion"))


def shipped_jobs(families):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.json")
        command = [DOUBLE, "-m", "tests.ascend_compile.collect", path, *families]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"could not collect the kernels:\n{done.stderr}")
        return json.loads(path.read_text())


def check(jobs):
    """Prints a row for each kernel, and gives the exit code."""
    limits = "".join(f"{f'{name.upper()}/{size // 1024}':>9}" for name, size in CAPACITY.items())
    print(f"{'KiB on Ascend950PR_9599':<72}{limits}")
    failed = 0
    for job, result in zip(jobs, compile_all(jobs), strict=True):
        found = faults(job, result)
        failed += bool(found)
        used = "".join(f"{result.get(name, 0) / 1024:9.1f}" for name in CAPACITY)
        verdict = f"FAIL: {'; '.join(found)}" if found else "native FP8" if job["native"] else "ok"
        print(f"{job['name']:<72}{used}  {verdict}")
    print(f"ascend-check: {len(jobs) - failed} passed, {failed} failed")
    return 1 if failed or not jobs else 0


if __name__ == "__main__":
    with ThreadPoolExecutor(WORKERS) as pool:
        shares = list(pool.map(shipped_jobs, [sys.argv[1:]] if sys.argv[1:] else SHARES))
    sys.exit(check([job for share in shares for job in share]))
