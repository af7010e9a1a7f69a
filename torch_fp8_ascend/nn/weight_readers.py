"""Finds the layers whose `weight` a model's own code reads, as T5 does to cast to its dtype.

Such code would take FP8 codes for values. It is found in the source, since a trial run needs
inputs, and covers only the branches that those take. In doubt, a layer counts as read.
"""

import ast
import functools
import inspect
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch

# Attribute names, with every index left out: `self.blocks[0].fc` is ("blocks", "fc").
Path = tuple[str, ...]
# The conditions of the `if` statements around some code, each with the value that leads to it.
Guards = tuple[tuple[ast.expr, bool], ...]

_SAME_IN_FP8 = {"device", "is_cpu", "is_cuda", "is_meta", "ndim", "numel", "shape", "size"}
_SETUP = re.compile(r"^_|(^|_)(init|initialize|reset|tie|resize|load|set|prune|weight_norm)(_|$)")
_FRAMEWORK = (
    "torch.",
    "torch_fp8_ascend.",
    "transformers.modeling_utils",
    "transformers.generation",
)
_CONTAINERS = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential
_ITERATORS = {"children", "get", "items", "values"}
_COMPARISONS = {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Gt: operator.gt}


@dataclass
class _Uses:
    reads: set[tuple[Path, Guards]] = field(default_factory=set)  # self.<path>.weight
    indirect_reads: set[Path] = field(default_factory=set)  # <a variable>.<path>.weight
    passed_on: set[Path] = field(default_factory=set)  # self.<path>, which a variable may hold


def read_layers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules whose `weight` is read by the code of another module."""
    found: set[torch.nn.Module] = set()
    configs = (vars(module).get("config") for module in model.modules())
    settings = {name for config in configs for name in getattr(config, "__dict__", ())}
    for module in model.modules():
        kind: type = type(module)
        uses = _uses(kind)
        paths = {
            path
            for path, guards in uses.reads
            if all(_truth(test, module, settings) in (None, taken) for test, taken in guards)
        }
        if uses.passed_on:
            kinds: set[type] = {type(sub) for sub in module.modules()}
            ends = {end for kind in kinds for end in _uses(kind).indirect_reads}
            paths |= {start + end for start in uses.passed_on for end in ends}
        found.update(sub for path in paths for sub in _follow(module, path) if sub is not module)
    return found


def _truth(test: ast.expr, module: torch.nn.Module, settings: set[str]) -> bool | None:
    """Its value, if the model's config decides it, as with BLOOM's `pretraining_tp > 1`."""
    match test:
        case ast.BoolOp(op, values):
            deciding, truths = isinstance(op, ast.Or), [_truth(x, module, settings) for x in values]
            return deciding if deciding in truths else None if None in truths else not deciding
        case ast.Compare(left, [op], [ast.Constant(int(right))]) if type(op) in _COMPARISONS:
            value = _setting(left, module, settings)
            return None if value is None else _COMPARISONS[type(op)](value, right)
    value = _setting(test, module, settings)
    return None if value is None else bool(value)


def _setting(node: ast.expr, module: torch.nn.Module, settings: set[str]) -> int | None:
    """The value of `self.config.name`, or of the module's copy of it in `self.name`."""
    if not isinstance(node, ast.Attribute) or node.attr not in settings:
        return None
    owners = {"self": module, "self.config": getattr(module, "config", None)}
    value = getattr(owners.get(ast.unparse(node.value)), node.attr, None)
    return value if isinstance(value, int) else None


def _follow(module: torch.nn.Module, path: Path) -> Iterator[torch.nn.Module]:
    if isinstance(module, _CONTAINERS):
        for item in module.children():
            yield from _follow(item, path)
    if not path:
        yield module
    elif (child := module._modules.get(path[0])) is not None:
        yield from _follow(child, path[1:])


@functools.cache
def _uses(kind: type) -> _Uses:
    """Over the class's public methods, except those that set it up, and all that they call."""
    methods: dict[str, list[FunctionType]] = {}
    for base in kind.__mro__:
        if not base.__module__.startswith(_FRAMEWORK):
            for name, member in vars(base).items():
                methods.setdefault(name, []).extend(_functions(member))
    pending = [
        x
        for name in methods
        if name == "__call__" or not _SETUP.search(name)
        for x in methods[name]
    ]
    uses, seen = _Uses(), set()
    while pending:
        if (function := pending.pop()) in seen:
            continue
        seen.add(function)
        for name in _scan(function, uses):
            helpers = _functions(function.__globals__.get(name))
            pending += methods.get(name, [])
            pending += [x for x in helpers if not (x.__module__ or "").startswith(_FRAMEWORK)]
    return uses


def _functions(member: Any) -> list[FunctionType]:
    if isinstance(member, property):
        member = member.fget
    if not isinstance(member, FunctionType | staticmethod | classmethod):
        return []
    function = inspect.unwrap(member)  # type: ignore[arg-type]
    return [function] if isinstance(function, FunctionType) else []


def _scan(function: FunctionType, uses: _Uses) -> set[str]:
    """Adds the function's uses, and returns the names that it mentions."""
    tree = _parse(function)
    if tree is None:  # typed at a prompt: any layer that it names may be the one
        names = function.__code__.co_names
        if "weight" in names:
            uses.reads.update(((name,), ()) for name in names)
        return set(names)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    mentioned: set[str] = set()
    for node, parent in parents.items():
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            continue
        on_self, path = _path(node)
        mentioned.update([node.id] if isinstance(node, ast.Name) else path[-1:])
        if isinstance(node, ast.Attribute) and node.attr == "weight":
            if getattr(parent, "attr", None) in _SAME_IN_FP8:
                continue
            if on_self:
                uses.reads.add((path[:-1], tuple(_guards(node, parents))))
            else:
                uses.indirect_reads.add(path[:-1])
        elif on_self and isinstance(parent, ast.Call) and parent.func is node:
            if path and path[-1] in _ITERATORS:
                uses.passed_on.add(path[:-1])
        elif on_self and not isinstance(parent, ast.Attribute | ast.Subscript | ast.Compare):
            uses.passed_on.add(path)
    return mentioned


def _guards(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[tuple[ast.expr, bool]]:
    while parent := parents.get(node):
        if isinstance(parent, ast.If) and node is not parent.test:
            yield parent.test, node in parent.body
        node = parent


@functools.cache
def _parse(function: FunctionType) -> ast.AST | None:
    try:
        source = inspect.getsource(function)
        # Not dedented, since a string inside may have lines that start further left.
        return ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None


def _path(node: ast.AST) -> tuple[bool, Path]:
    """Whether the expression starts at `self`, and the attributes that follow its start."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node, ast.Name) and node.id == "self", ()
    on_self, path = _path(node.value)
    return on_self, (*path, node.attr) if isinstance(node, ast.Attribute) else path
