"""Reads the compiler's final IR: functions made of blocks, with one op to a line."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

VALUE = re.compile(r"%[\w#.-]+")
_OP = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_DIALECT = re.compile(
    r"^(hivm_regbaseintrins\.intr\.|(llvm|arith|func|builtin|hivm\.hir)\.(intr\.|mlir\.)?)"
)
_TYPE = re.compile(r"memref<([\dx?]*)[a-z]+(\d+)(?:[^#]|#map)*?#hivm.address_space<(\w+)>>|\w+")


class ModelError(Exception):
    """The model cannot bound this kernel. Nothing that it does not know is taken to be free."""


class Type(NamedTuple):
    space: str = ""  # gm, ub, cbuf (L1) or cc (L0C); a scalar has none
    bits: int = 0


@dataclass(eq=False)
class Op:
    results: list[str]
    name: str  # without its dialect, since a 950's IR mixes llvm and arith
    operands: list[str]
    text: str  # all that follows the name

    @property
    def callee(self):
        return re.search(r"@(\w+)", self.text)[1]

    @property
    def operand_types(self):
        """Those of a call."""
        listed = re.search(r" : \((.*)\) ->", self.text)[1]
        return [Type(x[3], int(x[2])) if x[3] else Type() for x in _TYPE.finditer(listed)]

    @property
    def successors(self):
        """The label of each block that a branch may go to, and the values that it passes."""
        found = re.findall(r"(\^\w+)(\([^:]*)?", self.text) if self.name.startswith("cf.") else ()
        return [(label, VALUE.findall(passed)) for label, passed in found]


@dataclass
class Block:
    label: str
    parameters: list[str]
    ops: list[Op] = field(default_factory=list)


@dataclass
class Function:
    name: str
    header: str
    blocks: list[Block]

    @property
    def is_entry(self):
        return "hacc.entry" in self.header

    @property
    def is_cube(self):
        return "func_core_type<AIC>" in self.header

    @property
    def launch_parameters(self):
        """The kernel's own parameters and then the grid's three, without the runtime's."""
        declared = re.split(r"(?=%arg\d+:)", self.header)[1:]
        return [text.partition(":")[0] for text in declared if "hacc.arg_type" not in text]

    def loops(self):
        """The position of each loop's last block, by that of its first."""
        position = {block.label: index for index, block in enumerate(self.blocks)}
        return {
            position[label]: index
            for index, block in enumerate(self.blocks)
            for label, _ in block.ops[-1].successors
            if position[label] <= index
        }


def read(text):
    """The functions that have a body, by name."""
    functions, blocks = {}, None
    for line in map(str.strip, text.splitlines()):
        if line.startswith("func.func") and line.endswith("{"):
            name = re.search(r"@(\w+)", line)[1]
            blocks = [Block("entry", re.findall(r"(%arg\d+):", line))]
            functions[name] = Function(name, line, blocks)
        elif blocks is None or line == "}":
            blocks = None
        elif line.startswith("^"):
            blocks.append(Block(re.match(r"\^\w+", line)[0], VALUE.findall(line)))
        elif (found := _OP.match(line)) and not line.endswith("{"):
            results, name, rest = VALUE.findall(found[1] or ""), found[2], found[3]
            blocks[-1].ops.append(Op(results, _DIALECT.sub("", name), VALUE.findall(rest), rest))
        else:
            raise ModelError(f"cannot read this line of IR: {line[:200]}")
    return functions
