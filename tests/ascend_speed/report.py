"""Prints the bounds, saves them, and holds them to their floors."""

import csv
from pathlib import Path

FLOORS = Path(__file__).with_name("floors.csv")
SMALLEST_SHARE = 0.005
COST_TOLERANCE = 1.3


def describe(call, bounds, percent, of, chip):
    """A line for the call, and two for each of its launches."""
    whole = "the cube's peak" if of == "cube" else "HBM's bandwidth"
    time = chip.microseconds(sum(bound.cycles for bound in bounds))
    lines = [
        f"{call['work']} ({call['case']}): at most {percent:.1f}% of {whole}, {time:.1f} us or more"
    ]
    for launch, bound in zip(call["launches"], bounds, strict=True):
        shares = {pipe: cycles / bound.cycles for pipe, cycles in bound.busy.items()}
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        waits = 1 - shares[bound.limit]
        notes = [f"limited by {bound.limit}"]
        notes += [f"which waits {waits:.0%} of the time"] * (waits >= SMALLEST_SHARE)
        notes += ["zero-fills L1 in its K loop"] * bound.fills_in_loop
        name, time = launch["job"]["function"], chip.microseconds(bound.cycles)
        lines.append(f"  {name}, {time:.1f} us: {', '.join(notes)}")
        lines.append("    " + ", ".join(f"{p} {x:.0%}" for p, x in ranked if x >= SMALLEST_SHARE))
    return "\n".join(lines)


def misplanned(call, bounds):
    """Whether the planner's cost for a GEMM has strayed from the bound on its longest launch."""
    if call["planned_cycles"] is None:
        return False
    bound = max(bounds, key=lambda bound: bound.cycles)
    ratio = max(call["planned_cycles"], bound.busy["HBM"]) / bound.cycles
    return not 1 / COST_TOLERANCE <= ratio <= COST_TOLERANCE


def save(table, path):
    """`table` gives the percent for each (chip, work)."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("chip", "work", "percent"))
        writer.writerows((*row, f"{percent:.1f}") for row, percent in table.items())


def read_floors():
    with FLOORS.open(newline="") as file:
        return {(row["chip"], row["work"]): float(row["floor"]) for row in csv.DictReader(file)}


def summarise(table, filling, floors):
    """Prints a row for each work, and gives the exit code. `floors` is None where none apply."""
    failed = False
    print(f"\n{'chip':<6}{'work':<18}{'bound':>7}{'floor':>7}")
    for row, percent in table.items():
        floor = (floors or {}).get(row)
        notes = ["zero-fills L1 in a K loop"] * (row in filling)
        if floors is not None and (floor is None or percent < floor):
            failed = True
            notes.insert(0, "FAIL: it has no floor" if floor is None else "FAIL: below its floor")
        shown = "" if floor is None else f"{floor:.1f}"
        print(f"{row[0]:<6}{row[1]:<18}{percent:7.1f}{shown:>7}  {'; '.join(notes)}".rstrip())
    return int(failed)
