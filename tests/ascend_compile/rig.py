"""Compiles kernels for an Ascend chip in child processes, and judges what comes back."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
A950, A910B = "Ascend950PR_9599", "Ascend910B4"
CAPACITY = {  # in KiB
    A950: {"ub": 248, "l1": 512, "l0c": 256},
    A910B: {"ub": 192, "l1": 512, "l0c": 128},
}
WORKERS = 2


def compile_all(jobs, chip):
    """One result for each job, in order."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / ".venv/rigs/ascend", ROOT))),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TRITON_INTERPRET": "0",
    }

    def compile_share(share):
        run = subprocess.run(
            [sys.executable, HERE / "compiler.py", chip],
            input="".join(f"{json.dumps(job)}\n" for job in share),
            env=environment,
            capture_output=True,
            text=True,
        )
        if run.returncode:
            raise RuntimeError(f"the Ascend compiler rig failed:\n{run.stderr[-4000:]}")
        lines = [line for line in run.stdout.splitlines() if line.startswith("RESULT ")]
        return [json.loads(line.removeprefix("RESULT ")) for line in lines]

    # Calls that differ only in their sizes launch the same kernel.
    keys = [json.dumps(job | {"name": None, "default_for": None}) for job in jobs]
    jobs = list(dict(zip(keys, jobs, strict=True)).values())
    results = [None] * len(jobs)
    with ThreadPoolExecutor(WORKERS) as pool:
        shares = pool.map(compile_share, [jobs[i::WORKERS] for i in range(min(WORKERS, len(jobs)))])
        for i, share in enumerate(shares):
            results[i::WORKERS] = share
    by_key = dict(zip(dict.fromkeys(keys), results, strict=True))
    return [by_key[key] for key in keys]


def detours(result):
    return any(name.startswith("copy_ubuf_to_cbuf") for name in result["routines"])


def faults(job, result, chip):
    """Everything wrong with one compiled kernel."""
    if "error" in result:
        return [f"does not compile: {result['error']}"]
    found = [
        f"{name.upper()} overflow"
        for name, size in CAPACITY[chip].items()
        if result[name] > size * 1024
    ]
    if job.get("bytes") and result["names_fp8"]:
        found.append("its IR holds an FP8 type")
    if result["retried"]:
        found.append("fits only with optimisations dropped")
    if result["scalar_loops"]:
        found.append("an access became a scalar loop")
    if any(a != b for a, b in result["dots"]):
        found.append("a mixed dot is not upcast")
    if job.get("native"):
        products = [name for name in result["routines"] if name.startswith(("mma_tile", "mmadmx"))]
        if not any("float8" in name for name in products):
            found.append("misses the native FP8 routine")
        if detours(result):
            found.append("an operand detours through UB")
    return found
