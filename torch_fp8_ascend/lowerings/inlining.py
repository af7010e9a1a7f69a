"""Writes a kernel's own source as the text of a template.

Inductor's loads and stores name a kernel's arguments, so they must stand in its body. A part that
holds them is therefore given as source text, and is inlined with every function on the way to it.
"""

import ast
import copy
import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch_fp8_ascend.kernels.assembly import Function, callees

Parts = Mapping[str, Function | str]


def inline(kernel: Function, arguments: Mapping[str, str], parts: Parts) -> str:
    """The kernel's body. An argument that is not given is None."""
    values = {name: _parsed(arguments.get(name, "None")) for name in kernel.arg_names}
    body = _Inliner(kernel, values, parts).block(_definition(kernel).body)
    return ast.unparse(ast.fix_missing_locations(ast.Module(body, [])))


def carried(text: str, functions: Iterable[Function], parts: Parts) -> str:
    """The source of each function that `text` calls, of these and of those that they reach."""
    known: dict[str, Function] = {}
    waiting = [*functions, *parts.values()]
    while waiting:
        if not isinstance(function := waiting.pop(), str) and function not in known.values():
            assert known.setdefault(function.fn.__name__, function) is function, "a name is taken"
            waiting += callees(function, parts).values()
    sources, names = {}, _calls(text)
    while names:
        if (name := names.pop()) in known and name not in sources:
            sources[name] = ast.unparse(_Inliner(known[name], {}, parts).function())
            names += _calls(sources[name])
    return "".join(f"\n\n\n{source}" for source in sources.values())


class _Inliner(ast.NodeTransformer):
    """Puts values in place of parameters, and parts in place of slots."""

    def __init__(
        self, source: Function | str, values: Mapping[str, ast.expr], parts: Parts
    ) -> None:
        self.source, self.values, self.parts = source, values, parts
        self.callees = {} if isinstance(source, str) else callees(source, parts)

    def function(self) -> ast.FunctionDef:
        definition = _definition(self.source)
        definition.body = self.block(definition.body)
        return definition

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module: Any = self.generic_visit(ast.Module(statements, []))
        return module.body

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.callees:
            return ast.Name(self.callees[node.id].fn.__name__)
        return copy.deepcopy(self.values.get(node.id, node))

    def visit_If(self, node: Any) -> Any:
        test = self.visit(copy.deepcopy(node.test))
        if any(isinstance(part, ast.Name) for part in ast.walk(test)):
            return self.generic_visit(node)
        # Python warns of `is` beside a literal.
        holds = eval(ast.unparse(test).replace(" is not ", " != ").replace(" is ", " == "))
        taken = node.body if holds else node.orelse
        return self.block(taken) if isinstance(taken, list) else self.visit(taken)

    visit_IfExp = visit_If

    def visit_Assign(self, node: Any) -> Any:
        call = node.value
        if isinstance(call, ast.Constant) and isinstance(node, ast.Expr):  # a docstring
            return None
        callee = self.callees.get(getattr(getattr(call, "func", None), "id", ""))
        if callee is None or not self._reaches_text(callee):
            return self.generic_visit(node)
        definition = _definition(callee)
        names = [parameter.arg for parameter in definition.args.args]
        values = dict(zip(reversed(names), reversed(definition.args.defaults), strict=False))
        values |= dict(zip(names, map(self.visit, call.args), strict=False))
        values |= {keyword.arg: self.visit(keyword.value) for keyword in call.keywords}
        body: Any = _Inliner(callee, values, self.parts).block(definition.body)
        if isinstance(node, ast.Assign):
            target, result = self.visit(node.targets[0]), body.pop().value
            body += [ast.Assign([target], result)] * (ast.unparse(target) != ast.unparse(result))
        return body

    visit_Expr = visit_Assign

    def _reaches_text(self, source: Function | str) -> bool:
        return isinstance(source, str) or any(
            map(self._reaches_text, callees(source, self.parts).values())
        )


def _definition(source: Function | str) -> Any:
    return ast.parse(source if isinstance(source, str) else _text(source)).body[0]


@functools.cache
def _text(function: Function) -> str:
    return inspect.getsource(function.fn)


def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _calls(text: str) -> list[str]:
    return re.findall(r"(?<![\w.])(\w+)\(", text)
