"""Runs a function's scalar code, to learn which ops it issues, in what order and at what sizes.

The function is translated to Python, keeping only the integers that decide a branch or a cost.
Addresses drop out, so two cores that do the same work on different tiles leave the same trace.
"""

import re
from collections import defaultdict

from tests.ascend_speed.ir import ModelError

# What may be asked of a value: an integer's number; a memref's sizes and innermost stride; or
# the table of integers that a memref points into, and its offset there.
NUMBER, SHAPE, PLACE = "number", "shape", "place"

_FORMULAS = {
    name: formula
    for names, formula in {
        "add addi": "{0} + {1}",
        "sub subi": "{0} - {1}",
        "mul muli": "{0} * {1}",
        "sdiv divsi udiv divui": "int({0} / {1})",
        "srem remsi urem remui": "{0} - {1} * int({0} / {1})",
        "floordivsi": "{0} // {1}",
        "ceildivsi": "-(-{0} // {1})",
        "and andi": "{0} & {1}",
        "or ori": "{0} | {1}",
        "xor xori": "{0} ^ {1}",
        "shl shli": "{0} << {1}",
        "ashr shrsi lshr shrui": "{0} >> {1}",
        "abs math.absi": "abs({0})",
        "smin minsi": "{0} if {0} < {1} else {1}",
        "smax maxsi": "{0} if {0} > {1} else {1}",
        "umin minui": "min({0} % 2**64, {1} % 2**64)",
        "umax maxui": "max({0} % 2**64, {1} % 2**64)",
    }.items()
    for name in names.split()
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_IDS = {"get_block_idx": "block", "get_sub_block_idx": "sub_block"}
_CASTS = re.compile(
    r"unrealized_conversion_cast|index_cast(ui)?|trunci?|[sz]ext|ext[su]i|bitcast"
    r"|memref\.(cast|extract_strided_metadata|memory_space_cast)"
)
_VIEWS = "pointer_cast", "memref.view", "memref.reinterpret_cast"
_RESHAPES = "memref.collapse_shape", "memref.expand_shape"
# These take only scalar time. It is an error for a branch or a size to depend on one.
_UNFOLLOWED = re.compile(
    r"f(add|sub|mul|div|neg|abs|cmp)|(add|sub|mul|div|neg|cmp|ext|trunc|maximum|minimum)f"
    r"|(max|min)(imum|numf?)|math\.absf|fp(ext|trunc|to[su]i)|[su]itofp"
    r"|(extract|insert)value|getelementptr|undef|inttoptr|ptrtoint"
    r"|memref\.(alloca|extract_aligned_pointer_as_index)"
)
_OTHERS = "constant", "select", "icmp", "cmpi", "cf.br", "cf.cond_br", "return"
_SCALAR = {*_FORMULAS, *_IDS, *_VIEWS, *_RESHAPES, *_OTHERS}
_VARIABLE = re.compile(r"\bv\d+\b")


def _look_up(table, offset):
    if not isinstance(table, list):
        raise ModelError("a branch or a size depends on data that is not a table of integers")
    return table[offset]


class Program:
    """`wanted(op)` gives the (value, aspect) pairs on which an issued op's cost depends."""

    def __init__(self, function, wanted):
        self.function = function
        self.inputs = []  # the (parameter, aspect) pairs that `trace` takes
        blocks = function.blocks
        self._ops = [op for block in blocks for op in block.ops]
        self._definitions = {result: op for op in self._ops for result in op.results}
        self._positions = {block.label: index for index, block in enumerate(blocks)}
        self._expressions, self._unlinked, self._cells = {}, [], {}
        self._statements, self._passed = defaultdict(list), defaultdict(list)
        self._variables = 0
        self._issued = [[op for op in block.ops if self._is_issued(op)] for block in blocks]
        asked = [
            [_tuple(self._ask(*pair) for pair in wanted(op)) for op in ops] for ops in self._issued
        ]
        for op in self._ops:
            if op.name == "cf.cond_br":
                self._ask(op.operands[0], NUMBER)
        while self._unlinked:
            self._unlinked.pop()()
        self._recorded = [sorted(set(_VARIABLE.findall(" ".join(each)))) for each in asked]
        self._readers = [
            eval(f"lambda {', '.join(names)}: {_tuple(each)}")
            for names, each in zip(self._recorded, asked, strict=True)
        ]
        scope = {"look_up": _look_up}
        exec("\n".join(self._source()), scope)
        self._run = scope["run"]

    def trace(self, inputs, block=0, sub_block=0):
        """One entry for each visit to a block that issues something."""
        entries = []
        self._run(entries.append, block, sub_block, *inputs)
        return tuple(entries)

    def issued(self, entry):
        """The ops of an entry of a trace, each with the values that were wanted of it."""
        position, *values = entry
        return zip(self._issued[position], self._readers[position](*values), strict=True)

    def _is_issued(self, op):
        if op.name in ("memref.load", "memref.store"):
            return "address_space" in op.text  # otherwise it is a counter on the stack
        return not (
            op.name in _SCALAR or _CASTS.fullmatch(op.name) or _UNFOLLOWED.fullmatch(op.name)
        )

    def _variable(self):
        self._variables += 1
        return f"v{self._variables}"

    def _assign(self, op, formula):
        self._statements[op].append(f"{(name := self._variable())} = {formula}")
        return name

    def _ask(self, value, aspect):
        """A Python expression for one aspect of a value. Only what is asked for is computed."""
        if (value, aspect) not in self._expressions:
            op = self._definitions.get(value.partition("#")[0])
            found = self._result(op, value, aspect) if op else self._parameter(value, aspect)
            self._expressions[value, aspect] = found
        return self._expressions[value, aspect]

    def _parameter(self, value, aspect):
        name = self._variable()
        block = next(block for block in self.function.blocks if value in block.parameters)

        def link():
            for op in self._ops:
                for side, (label, passed) in enumerate(op.successors):
                    if label == block.label:
                        source = self._ask(passed[block.parameters.index(value)], aspect)
                        self._passed[op, side].append((name, source))

        if block is self.function.blocks[0]:
            self.inputs.append((value, aspect))
        else:
            self._unlinked.append(link)  # later, since a loop's value depends on itself
        return name

    def _cell(self, address):
        def link():
            for op in self._ops:
                if op.name == "memref.store" and op.operands[1] == address:
                    self._statements[op].append(f"{name} = {self._ask(op.operands[0], NUMBER)}")

        if address not in self._cells:
            name = self._cells[address] = self._variable()
            self._unlinked.append(link)
        return self._cells[address]

    def _result(self, op, value, aspect):
        if op.name == "select":
            first, second = (self._ask(operand, aspect) for operand in op.operands[1:])
            if first == second:
                return first
            return self._assign(op, f"{first} if {self._ask(op.operands[0], NUMBER)} else {second}")
        if _CASTS.fullmatch(op.name) and value == op.results[0]:
            source = self._ask(op.operands[0], aspect)
            if op.text.endswith("to i1"):
                return f"({source} & 1)"
            return f"(-{source})" if op.name in ("sext", "extsi") and ": i1 " in op.text else source
        found = self._number(op) if aspect == NUMBER else self._view(op, aspect)
        if found is None:
            raise ModelError(f"a branch or a size depends on {op.name}{op.text[:120]}")
        return found

    def _number(self, op):
        if op.name == "constant":
            literal = re.match(r"[ (](true|false|-?\d+)( : i|\)|$)", op.text)
            return literal and {"true": "1", "false": "0"}.get(literal[1], f"({literal[1]})")
        if op.name in _IDS:
            return self._assign(op, _IDS[op.name])
        if op.name == "memref.load":
            address, *indices = op.operands
            if not self._is_issued(op):
                return self._assign(op, self._cell(address))
            if len(indices) != 1 or "space<gm>" not in op.text:
                return None
            place, index = self._ask(address, PLACE), self._ask(indices[0], NUMBER)
            return self._assign(op, f"look_up({place}[0], {place}[1] + {index})")
        formula = _FORMULAS.get(op.name)
        if op.name in ("icmp", "cmpi"):
            sign, relation = re.match(r"\W*([su]?)(\w\w)", op.text).groups()
            wrap = " % 2**64" * (sign == "u")
            formula = f"{{0}}{wrap} {_COMPARISONS[relation]} {{1}}{wrap}"
        if formula:
            return self._assign(op, formula.format(*(self._ask(x, NUMBER) for x in op.operands)))

    def _view(self, op, aspect):
        def listed(key):
            items = re.search(rf"{key}: \[(.*?)\]", op.text)[1].split(", ")
            return [item for item in items if item] or ["1"]

        def number(item):
            return self._ask(item, NUMBER) if item.startswith("%") else item

        if op.name == "memref.reinterpret_cast":
            if aspect == PLACE:
                return f"({self._ask(op.operands[0], PLACE)}[0], {number(listed('offset')[0])})"
            return f"({_tuple(map(number, listed('sizes')))}, {number(listed('strides')[-1])})"
        if aspect == SHAPE and op.name in _VIEWS + _RESHAPES:
            sizes = re.findall(r"memref<([\dx?]*)", op.text)[-1].split("x")[:-1]
            if "?" not in sizes:
                return f"({_tuple(sizes)}, 1)"
            if op.name in _RESHAPES:  # the count of elements is all that is used of a reshape
                return self._ask(op.operands[0], SHAPE)

    def _source(self):
        inputs = "".join(f", {self._expressions[pair]}" for pair in self.inputs)
        yield f"def run(record, block, sub_block{inputs}):"
        yield " at = 0"
        loops, open_loops = self.function.loops(), []
        for position, block in enumerate(self.function.blocks):
            if position in loops:
                yield f"{' ' * (len(open_loops) + 1)}while at == {position}:"
                open_loops.append(loops[position])
            indent = " " * (len(open_loops) + 1)
            yield f"{indent}if at == {position}:"
            yield from (f"{indent} {line}" for line in self._body(position, block))
            while open_loops and open_loops[-1] == position:
                open_loops.pop()
        yield " raise AssertionError('the loops of this function do not nest')"

    def _body(self, position, block):
        for op in block.ops:
            yield from self._statements[op]
        if self._issued[position]:
            yield f"record({_tuple([str(position), *self._recorded[position]])})"
        last = block.ops[-1]
        jumps = []
        for side, (label, _) in enumerate(last.successors):
            moves = [("at", str(self._positions[label])), *self._passed[last, side]]
            jumps.append(" = ".join(map(", ".join, zip(*moves, strict=True))))
        if last.name == "cf.cond_br":
            yield f"if {self._ask(last.operands[0], NUMBER)}: {jumps[0]}"
            yield f"else: {jumps[1]}"
        else:
            yield jumps[0] if jumps else "return"


def _tuple(expressions):
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
