"""`make ascend-speed`: an upper bound on each call's speed, from the compiler's final IR."""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.ascend_compile.rig import A910B, A950, compile_all
from tests.ascend_speed import bounds, rates, report
from tests.ascend_speed.ir import ModelError
from tests.ascend_speed.works import DEFAULT_SHAPE, WORKS
from tests.processes import DOUBLE, ROOT, run

SOCS = {"950": A950, "910B": A910B}


def shape(text):
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"a shape is MxNxK, as in {DEFAULT_SHAPE}")
    return text


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.ascend_speed", description=__doc__)
    works = list(dict.fromkeys(name for names in WORKS.values() for name in names))
    add = parser.add_argument
    add("--shape", type=shape, default=DEFAULT_SHAPE, metavar="MxNxK")
    add("--chip", nargs="+", choices=list(WORKS), default=list(WORKS))
    add("--work", nargs="+", choices=works, default=works)
    add("--pessimistic", nargs="*", choices=list(rates.PESSIMISTIC), help="alone, it means all")
    add("--output", type=Path, default=ROOT / "build", metavar="FOLDER")
    options = parser.parse_args(arguments)
    if not any(name in WORKS[chip] for chip in options.chip for name in options.work):
        parser.error("that chip has no such work")
    if options.pessimistic == []:
        options.pessimistic = list(rates.PESSIMISTIC)
    return options


def collect(chip, size, works):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calls.json")
        done = run(
            *(DOUBLE, "-m", "tests.ascend_speed.collect", path, chip, size, *works),
            cwd=ROOT,
            NPU_DOUBLE_SOC=SOCS[chip],
            NPU_DOUBLE_CORES=str(rates.CHIPS[chip].cores),
            TORCH_FP8_ASCEND_BACKEND="triton",
            XDG_CACHE_HOME=folder,  # so that no tuning file chooses the tiles
            TORCHINDUCTOR_CACHE_DIR=folder,
        )
        if done.returncode:
            sys.exit(f"could not collect the launches:\n{done.stderr}")
        return json.loads(path.read_text())


def compiled(calls, chip):
    """Each call, with the compiler's result for each of its launches."""
    jobs = [launch["job"] | {"keep_ir": True} for call in calls for launch in call["launches"]]
    results = iter(compile_all(jobs, SOCS[chip]))
    return [(call, [next(results) for _ in call["launches"]]) for call in calls]


def keep(call, results, folder):
    """Saves a call's launch arguments and IR."""
    folder = folder / call["work"] / re.sub(r"\W+", "-", call["case"])
    folder.mkdir(parents=True)
    for number, (launch, result) in enumerate(zip(call["launches"], results, strict=True), 1):
        if "ir" in result:
            (folder / f"{number}-{launch['job']['function']}.mlir").write_text(result["ir"])
            launch["parameters"] = result["parameters"]  # the arguments that the IR takes
    (folder / "call.json").write_text(json.dumps(call, indent=1))


def main(arguments=None):
    options = parse(arguments)
    path, kept = options.output / "ascend-speed.csv", options.output / "ascend-speed"
    path.unlink(missing_ok=True)
    table, filling, unbounded, misplanned = {}, set(), set(), set()
    for name in dict.fromkeys(options.chip):
        works = [work for work in WORKS[name] if work in options.work]
        if not works:
            continue
        for work in works:
            shutil.rmtree(kept / name / work, ignore_errors=True)
        chip = rates.pessimistic(rates.CHIPS[name], options.pessimistic or ())
        print(f"{SOCS[name]}, {options.shape}. These are bounds, and not measurements.", flush=True)
        for call, results in compiled(collect(name, options.shape, works), name):
            row, of = (name, call["work"]), WORKS[name][call["work"]].of
            keep(call, results, kept / name)
            try:
                found = bounds.call_bounds(call, results, chip)
                percent = bounds.percent(call, found, of, chip)
            except ModelError as error:
                print(f"{call['work']} ({call['case']}): FAIL: {error}")
                unbounded.add(row)
                continue
            print(report.describe(call, found, percent, of, chip), flush=True)
            table[row] = min(percent, table.get(row, percent))
            if any(bound.fills_in_loop for bound in found):
                filling.add(row)
            if report.misplanned(call, found):
                misplanned.add(row)
    table = {row: percent for row, percent in table.items() if row not in unbounded}
    report.save(table, path)
    has_floors = options.shape == DEFAULT_SHAPE and not options.pessimistic
    code = report.summarise(table, filling, report.read_floors() if has_floors else None)
    for row in sorted(unbounded):
        print(f"FAIL: no bound for {' '.join(row)}")
    for row in sorted(misplanned) if has_floors else ():
        print(f"FAIL: the tile costs are far from the bound for {' '.join(row)}")
    return 1 if unbounded or (misplanned and has_floors) else code


if __name__ == "__main__":
    sys.exit(main())
