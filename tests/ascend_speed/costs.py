"""What each op that a core issues asks of its pipes."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tests.ascend_speed.ir import ModelError
from tests.ascend_speed.pipes import FREE_L0, SIBLINGS, Barrier, Busy, Set, Wait
from tests.ascend_speed.scalar import NUMBER, SHAPE, Program

_FREE = re.compile(r"set_(ctrl|mask_norm|ffts_base_addr|atomic)")  # each writes a register
_PRODUCTS = re.compile(r"mma_tile_|mmadmxL1_")
_FILLS = re.compile(r"set_l1_")
_TRANSFERS = re.compile(
    r"(nd2nz|fixpipe|load_(scale_)?gm_to_(ubuf|cbuf)|store_ubuf_to_gm|copy_ubuf_to_cbuf)_"
)
# The vector library's routines, by how many operands come before their scratch buffers.
_VECTOR_ROUTINES = {
    r"arange": 1,
    r"v(abs|cast|exp|ln|not|rec|relu|rsqrt|sqrt)|broadcast|copy_ubuf_to_ubuf|transpose": 2,
    r"(enablevc_)?reduce|deinterleave|cumsum|flip": 2,
    r"v(add|cmp|div|max|min|mul|shl|shr|sub)s?|v(and|or|xor)|interleave": 3,
    r"vsel": 4,
}
# The instructions of a 950's vector function. Work on masks is taken to hide behind the rest.
_INSTRUCTIONS = {
    "load": r"vld(as|us|sx[12])|vgather2\w*",
    "store": r"vst(as|us|sx[12])|vsstb|vscatter\w*",
    "slow": r"v(divf?|exp|expdif|ln|rec|r?sqrt)",
    "plain": r"v(add|sub|mul|max|min|shl|shr|cmp)s?|v(abs|and|neg|not|or|xor|sel|mula|mull|relu)"
    r"|v(br|ci|dup[ims]?|d?intlv|pack|[sz]unpack|rnd|trc)|vcvt[fi][fi]|vcg?(add|max|min)",
    "mask": r"p(and|d?intlv|ge|lds|ltm?|not|or|pack|set|sts|stu|unpack|xor)|movvp|init|mem",
}


class Rule(NamedTuple):
    wanted: list  # the (value, aspect) pairs that `steps` takes
    steps: Callable


def is_product(op):
    return op.name == "call" and bool(_PRODUCTS.match(op.callee))


def is_fill(op):
    return op.name == "call" and bool(_FILLS.match(op.callee))


class Costs:
    def __init__(self, functions, chip):
        self.functions, self.chip = functions, chip
        self._rules = {}

    def wanted(self, op):
        self._rules[op] = self._rule(op)
        return self._rules[op].wanted

    def steps(self, op, values):
        return self._rules[op].steps(*values)

    def _rule(self, op):
        if op.name == "call":
            return self._routine(op)
        if op.name in ("set_flag", "wait_flag", "sync_block_set", "sync_block_wait"):
            return _flag(op)
        if op.name == "pipe_barrier":  # one pipe's ops already run one after another
            return Rule([], lambda: [Barrier()] * ("PIPE_ALL" in op.text))
        if op.name in ("memref.load", "memref.store"):
            return Rule([], lambda: [Busy("S", 1 / self.chip.scalar_accesses)])
        if _FREE.fullmatch(op.name):
            return Rule([], list)
        raise ModelError(f"unknown op {op.name}")

    def _routine(self, op):
        name = op.callee
        if name in self.functions:
            return self._vector_function(op)
        typed = list(zip(op.operands, op.operand_types, strict=True))
        if is_product(op):
            return self._product(name, typed)
        if is_fill(op):
            return _on_memrefs(typed, lambda x: [Busy("MTE2", x.bytes / self.chip.l1_fill)])
        if _TRANSFERS.match(name):
            return _on_memrefs(typed[:2], lambda *ends: [transfer(self.chip, name, *ends)])
        for family, count in _VECTOR_ROUTINES.items():
            if re.match(rf"({family})_", name):
                rate = self.chip.vector_bytes
                return _on_memrefs(
                    typed[:count], lambda *x, rate=rate: [Busy("V", max(y.bytes for y in x) / rate)]
                )
        raise ModelError(f"unknown routine {name}")

    def _product(self, name, typed):
        bits = next(kind.bits for _, kind in typed if kind.space == "cbuf")
        if bits not in (self.chip.fastest_bits, 16, 32):
            raise ModelError(f"no rate is known for the {bits}-bit product {name}")
        scalars = [(value, NUMBER) for value, kind in typed if not kind.space]
        first = int(name.startswith("mma_tile"))  # its first scalar says whether to clear L0C

        def steps(m, k, n, ready_a, ready_b, free_a, free_b):
            """The routine itself waits for its operands in L1, and frees them. -1 is no event."""
            waits = [Wait("MTE1", ("MTE2", "MTE1", x)) for x in (ready_a, ready_b) if x >= 0]
            frees = [Set("MTE1", ("MTE1", "MTE2", x)) for x in (free_a, free_b) if x >= 0]
            return [*waits, *product(self.chip, m, n, k, bits), *frees]

        return Rule(scalars[first : first + 7], steps)

    def _vector_function(self, op):
        function, chip = self.functions[op.callee], self.chip
        kinds, known = {}, {}

        def classify(instruction):
            kinds[instruction] = _kind_of(instruction)
            return []

        program = Program(function, classify)

        def steps(*inputs):
            if inputs not in known:
                seen = Counter()
                for entry, visits in Counter(program.trace(inputs)).items():
                    for instruction, _ in program.issued(entry):
                        seen[kinds[instruction]] += visits
                known[inputs] = max(
                    (seen["plain"] + seen["slow"] * chip.slow_vector_issues) / chip.vector_issues,
                    (seen["load"] + seen["store"]) / chip.vector_accesses,
                    seen["store"] / chip.vector_stores,
                )
            return [Busy("V", known[inputs])]

        passed = dict(zip(function.blocks[0].parameters, op.operands, strict=True))
        return Rule([(passed[value], aspect) for value, aspect in program.inputs], steps)


class Memref(NamedTuple):
    space: str
    bits: int
    elements: int
    is_strided: bool = False

    @property
    def bytes(self):
        return self.elements * self.bits / 8


def _on_memrefs(typed, steps):
    typed = [(value, kind) for value, kind in typed if kind.space]

    def described(*shapes):
        for (_, kind), (sizes, stride) in zip(typed, shapes, strict=True):
            yield Memref(*kind, math.prod(max(size, 0) for size in sizes), stride != 1)

    return Rule([(value, SHAPE) for value, _ in typed], lambda *shapes: steps(*described(*shapes)))


def _kind_of(op):
    if op.name in ("memref.load", "memref.store"):
        return op.name.removeprefix("memref.")
    for kind, names in _INSTRUCTIONS.items():
        if re.fullmatch(rf"hivm\.({names})(\..*)?", op.name):
            return kind
    raise ModelError(f"unknown vector instruction {op.name}")


def _flag(op):
    source, target = re.findall(r"PIPE_(\w+)", op.text)
    crosses = SIBLINGS if "INTER_SUBBLOCK" in op.text else op.name.startswith("sync_block")
    fixed = re.search(r"(?:EVENT_ID|flag = )(\d+)", op.text)

    def steps(number=None):
        number = int(fixed[1]) if fixed else number
        flag = number if crosses else (source, target, number)
        return [Set(source, flag, crosses) if "set" in op.name else Wait(target, flag, crosses)]

    return Rule([] if fixed else [(op.operands[0], NUMBER)], steps)


def transfer(chip, name, source, target):
    route = source.space, target.space
    if route == ("cc", "ub") and "dual" in name:  # the target is one vector core's half
        return Busy("FIX", 2 * target.bytes / chip.l0c_to_both_ubs)
    if route == ("cc", "ub"):
        return Busy("FIX", target.bytes / chip.l0c_to_ub)
    if route == ("ub", "cbuf"):
        return Busy("MTE3", source.bytes / chip.ub_to_l1)
    if route in (("gm", "cbuf"), ("gm", "ub")):
        return Busy("MTE2", _moving(chip, source, chip.l2_read), read=source.bytes)
    if route == ("ub", "gm"):
        return Busy("MTE3", _moving(chip, target, chip.ub_to_l2), written=target.bytes)
    if route == ("cc", "gm"):
        return Busy("FIX", _moving(chip, target, chip.l2_write), written=target.bytes)
    raise ModelError(f"no rate is known for {name}, from {source.space} to {target.space}")


def _moving(chip, memref, rate):
    return max(memref.bytes / rate, memref.is_strided * memref.elements / chip.strided_elements)


def product(chip, m, n, k, bits):
    """K goes in slices that fill half of L0A or L0B, so one loads while the last is multiplied."""
    m, n = (_round_up(size, chip.cube_side) for size in (m, n))
    depth = _round_up(k * bits // 8, chip.cube_depth_bytes)
    if min(m, n, depth) <= 0:
        return
    longest = chip.l0_bytes // 2 // max(m, n) // chip.cube_depth_bytes * chip.cube_depth_bytes
    for start in range(0, depth, longest):
        size = min(longest, depth - start)
        yield Wait("MTE1", FREE_L0)
        yield Busy("MTE1", m * size / chip.l1_to_l0a + n * size / chip.l1_to_l0b)
        yield Busy("M", m * n * size * 8 / bits / chip.macs(bits), after="MTE1")
        yield Set("M", FREE_L0)


def _round_up(size, multiple):
    return -(-size // multiple) * multiple
