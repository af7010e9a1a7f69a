"""The least time that a launch can take on its busiest core, and a call over all its launches."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.ascend_speed import ir, pipes
from tests.ascend_speed.costs import Costs, is_fill, is_product
from tests.ascend_speed.ir import ModelError
from tests.ascend_speed.pipes import CUBE, VECTORS
from tests.ascend_speed.scalar import PLACE, Program


class Bound(NamedTuple):
    cycles: float
    busy: dict[str, float]  # the cycles that each pipe works; of two vector cores, the busier's
    fills_in_loop: bool = False  # whether any core zero-fills L1 inside a loop over K

    @property
    def limit(self):
        return max(self.busy, key=self.busy.get)


class _Entry:
    """The function that a cube or a vector core starts in."""

    def __init__(self, function, costs, arguments):
        self.program, self.costs = Program(function, costs.wanted), costs
        names = function.launch_parameters
        if len(names) != len(arguments):
            raise ModelError(f"{function.name} takes {len(names)} values, not {len(arguments)}")
        given = dict(zip(names, arguments, strict=True))
        self.inputs = [
            (given.get(name), 0) if aspect == PLACE else given[name]
            for name, aspect in self.program.inputs
        ]
        self.steps = functools.cache(self._steps)

    def _steps(self, visit):
        return [step for pair in self.program.issued(visit) for step in self.costs.steps(*pair)]

    def fills_in_loop(self, visit):
        """A loop over K is the innermost loop around a product."""
        if not any(is_fill(op) for op, _ in self.program.issued(visit)):
            return False
        function = self.program.function
        around = [loop for loop in function.loops().items() if loop[0] <= visit[0] <= loop[1]]
        first, last = max(around, default=(0, -1))
        return any(
            is_product(op) for block in function.blocks[first : last + 1] for op in block.ops
        )


def launch_bound(text, arguments, grid, chip):
    """`arguments` are the compiled kernel's: integers, and None or a table for a pointer."""
    functions = ir.read(text)
    costs, entries = Costs(functions, chip), {}
    for function in functions.values():
        if function.is_entry:
            entry = _Entry(function, costs, [*arguments, *grid])
            entries |= dict.fromkeys([CUBE] if function.is_cube else VECTORS, entry)
    if not entries:
        raise ModelError("the IR has no entry function")
    cores = dict.fromkeys(_traces(entries, math.prod(grid), chip))  # alike cores are timed once
    bounds = [_core_bound(dict(traces), entries, chip) for traces in cores]
    slowest = max(bounds, key=lambda bound: bound.cycles)
    return slowest._replace(fills_in_loop=any(bound.fills_in_loop for bound in bounds))


def _traces(entries, programs, chip):
    """For each core, its units and what they issue. Programs are dealt to the cores in turn."""
    has_cube = CUBE in entries
    places = chip.cores if has_cube else 2 * chip.cores
    programs = min(programs, places) if chip.loops_over_grid else programs

    def trace(unit, core):
        half, entry = int(unit == VECTORS[1]), entries[unit]
        first, sub_block = (core, half) if has_cube else (core + half * chip.cores, 0)
        blocks = range(first, programs, places)
        return sum((entry.program.trace(entry.inputs, block, sub_block) for block in blocks), ())

    for core in range(min(programs, chip.cores)):
        yield tuple((unit, trace(unit, core)) for unit in entries)


def _core_bound(traces, entries, chip):
    busy, shared, fills = defaultdict(float), Counter(), False
    for unit, trace in traces.items():
        own = Counter()
        for visit, count in Counter(trace).items():
            fills |= entries[unit].fills_in_loop(visit)
            for step in entries[unit].steps(visit):
                if isinstance(step, pipes.Busy):
                    own[f"{unit.split()[0]} {step.pipe}"] += count * step.cycles
                    shared["L2 reads"] += count * step.read / chip.l2_read
                    shared["L2 writes"] += count * step.written / chip.l2_write
        for pipe, cycles in own.items():
            busy[pipe] = max(busy[pipe], cycles)
    steps = {
        unit: itertools.chain.from_iterable(map(entries[unit].steps, trace))
        for unit, trace in traces.items()
    }
    return Bound(max([pipes.finish(steps), *shared.values()]), {**busy, **shared}, fills)


def hbm_bytes(call, chip):
    """What each launch must move over HBM.

    An input crosses it once, in the first launch that is given it, and an output in the last.
    Scratch stays in L2, except for what a launch has beyond L2's size.
    """
    launches, buffers = call["launches"], call["buffers"]
    moved, left = [0] * len(launches), [buffer["bytes"] for buffer in buffers]
    numbered = list(enumerate(launches))
    for role, order in (("input", numbered), ("output", numbered[::-1])):
        for number, launch in order:
            for index, size in launch["views"]:
                if buffers[index]["role"] == role:
                    moved[number] += (share := min(size, left[index]))
                    left[index] -= share
    for number, launch in numbered:
        views = dict(sorted(map(tuple, launch["views"])))  # the largest view of each buffer
        scratch = sum(size for index, size in views.items() if buffers[index]["role"] == "scratch")
        moved[number] += max(scratch - chip.l2_bytes, 0)
    return moved


def call_bounds(call, results, chip):
    """A bound for each launch, given the compiler's results. Launches follow on with no gap."""
    if call["vendor_ops"] or not call["launches"]:
        raise ModelError(f"the call does work outside Triton kernels: {call['vendor_ops']}")
    bounds, launches = [], []
    for launch, result in zip(call["launches"], results, strict=True):
        if "error" in result:
            raise ModelError(f"{launch['job']['function']} does not compile: {result['error']}")
        arguments = [launch["arguments"][name] for name in result["parameters"]]
        bounds.append(bound := launch_bound(result["ir"], arguments, launch["grid"], chip))
        # One that stands by for rare data, after a launch that has written, moves nothing.
        stands_by = not bound.busy.get("L2 writes") and bounds[0].busy.get("L2 writes")
        launches.append(launch | {"views": []} if stands_by else launch)
    moving = map(chip.hbm_cycles, hbm_bytes(call | {"launches": launches}, chip))
    return [
        bound._replace(cycles=max(bound.cycles, hbm), busy=bound.busy | {"HBM": hbm})
        for bound, hbm in zip(bounds, moving, strict=True)
    ]


def percent(call, bounds, of, chip):
    """The most that a call can reach of the cube's peak, or of HBM's bandwidth."""
    if of == "HBM":
        useful = sum(buffer["bytes"] for buffer in call["buffers"] if buffer["role"] != "scratch")
        ideal = chip.hbm_cycles(useful)
    else:
        ideal = call["macs"] / chip.cores / chip.macs(chip.fastest_bits)
    share = ideal / sum(bound.cycles for bound in bounds)
    if round(share, 6) > 1:
        raise ModelError("the launches, as they were followed, do less than the call's work")
    return 100 * share
