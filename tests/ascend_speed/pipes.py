"""Times a cube and its two vector cores. Each pipe works in order, and waits only for flags.

S is the scalar unit, which issues everything. MTE2 loads from L2, MTE1 feeds the cube M from L1,
FIX empties L0C, V is the vector unit, and MTE3 stores from UB.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from tests.ascend_speed.ir import ModelError

CUBE, VECTORS = "cube", ("vector 0", "vector 1")
FREE_L0 = "a free half of L0A and L0B"  # a flag that the cube's routines keep among themselves
SIBLINGS = 2  # in place of `crosses`, for a flag at which the two vector cores meet


class Busy(NamedTuple):
    pipe: str
    cycles: float
    after: str = "S"  # it starts no sooner than this pipe's earlier work ends
    read: float = 0  # bytes from L2
    written: float = 0  # bytes to L2


class Set(NamedTuple):
    pipe: str
    flag: object
    crosses: bool = False  # between the cube and both vector cores


class Wait(NamedTuple):
    pipe: str
    flag: object
    crosses: bool = False


class Barrier(NamedTuple):
    """Nothing more is issued until every pipe is idle."""


def finish(steps_by_unit):
    """The cycle at which the last pipe of any unit falls idle."""
    mail = defaultdict(lambda: defaultdict(deque))  # when each flag was set, by sender and receiver
    clocks = {unit: defaultdict(float) for unit in steps_by_unit}
    running = [_run(unit, steps, clocks[unit], mail) for unit, steps in steps_by_unit.items()]
    while running:
        moved = [next(unit, None) for unit in running]
        if all(answer is False for answer in moved):
            raise ModelError("every unit waits for a flag that no other sets")
        running = [unit for unit, answer in zip(running, moved, strict=True) if answer is not None]
    return max((time for clock in clocks.values() for time in clock.values()), default=0)


def _run(unit, steps, clock, mail):
    """Whenever it must wait for another unit, this yields whether it has got any further."""
    peers = VECTORS if unit == CUBE else (CUBE,)
    own = mail[unit, unit]
    own[FREE_L0].extend((0, 0))
    outboxes = [own], [mail[unit, x] for x in peers], [mail[unit, x] for x in VECTORS]
    inboxes = [own], [mail[x, unit] for x in peers], [mail[x, unit] for x in VECTORS]
    for step in steps:
        kind = type(step)
        if kind is Busy:
            pipe, cycles, after, _, _ = step
            clock[pipe] = max(clock[pipe], clock[after], clock["S"]) + cycles
        elif kind is Set:
            pipe, flag, crosses = step
            for box in outboxes[crosses]:
                box[flag].append(max(clock[pipe], clock["S"]))
        elif kind is Wait:
            pipe, flag, crosses = step
            for box in inboxes[crosses]:
                moved = True
                while not box[flag]:
                    yield moved
                    moved = False
                clock[pipe] = max(clock[pipe], box[flag].popleft())
        else:
            clock["S"] = max(clock.values(), default=0)
