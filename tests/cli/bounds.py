"""`make report-bounds`: writes the speed model's bounds into the file that `report` reads."""

import json
import tempfile
from pathlib import Path

from tests.ascend_speed.__main__ import SOCS, compiled
from tests.ascend_speed.bounds import call_bounds
from tests.ascend_speed.rates import CHIPS
from tests.processes import DOUBLE, ROOT, run
from torch_fp8_ascend.diagnostics.benchmark.rates import BOUNDS


def assumed_rates(chip):
    """By the pipe that works at each."""
    rates = {
        "cube M": ["the cube's clock", f"{chip.ghz:g} GHz"],
        "L2 reads": ["reads from L2", f"{chip.l2_read:g} bytes a cycle"],
        "vector V": ["vector work", f"{chip.vector_bytes:g} bytes a cycle"],
        "HBM": ["HBM", f"{chip.hbm_gb_per_s:g} GB/s"],
    }
    if chip is CHIPS["950"]:  # a 910B has no such path
        rates["cube FIX"] = ["L0C to UB", f"{chip.l0c_to_both_ubs:g} bytes a cycle"]
    return rates


def modelled(short_name, folder):
    chip, path = CHIPS[short_name], folder / "calls.json"
    done = run(
        *(DOUBLE, "-m", "tests.cli.benchmark_launches", path),
        cwd=ROOT,
        NPU_DOUBLE_SOC=SOCS[short_name],
        NPU_DOUBLE_CORES=str(chip.cores),
        TORCH_FP8_ASCEND_BACKEND="triton",
    )
    assert done.returncode == 0, done.stderr
    name, calls = json.loads(path.read_text())
    rates, works = assumed_rates(chip), {}

    def total(cycles):
        return round(chip.microseconds(sum(cycles)), 1)

    for call, results in compiled(calls, short_name):
        bounds = call_bounds(call, results, chip)
        works[call["work"]] = {
            "path": call["path"],
            "us": total(x.cycles for x in bounds),
            "busy_us": {pipe: total(x.busy.get(pipe, 0) for x in bounds) for pipe in rates},
        }
    facts = {"cores": chip.cores, "hbm_gb_per_s": chip.hbm_gb_per_s}
    return name, facts | {"rates": rates, "works": works}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = dict(modelled(short_name, Path(folder)) for short_name in CHIPS)
    BOUNDS.write_text(json.dumps(found, indent=1) + "\n")
