"""Puts a kernel together from parts.

A kernel calls a part through a slot: a global name, such as MAIN_LOOP, that holds None. `assemble`
gives a copy of the kernel in which the slots hold functions. Parts cannot be constexpr arguments
instead, because Triton-Ascend 3.2 refuses to launch with a callable one. As globals, their source
also enters Triton's cache key.
"""

import ast
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import triton

Function = Any  # made by `triton.jit`, for a compiler or for the interpreter


@functools.cache
def assemble(kernel: Function, **parts: Function) -> Function:
    """`parts` are given by the names of their slots."""
    copies: dict[Function, Function] = {}

    def link(function: Function) -> Function:
        if function not in copies:
            linked = {name: link(x) for name, x in callees(function, parts).items()}
            stock, scope = function.fn, function.fn.__globals__
            if all(scope[name] is x for name, x in linked.items()):
                return copies.setdefault(function, function)
            copy = types.FunctionType(stock.__code__, scope | parts | linked)
            copy.__defaults__, copy.__annotations__ = stock.__defaults__, stock.__annotations__
            unspecialised = getattr(function, "do_not_specialize", None)
            copies[function] = triton.jit(copy, do_not_specialize=unspecialised)
        return copies[function]

    return link(kernel)


def callees(function: Function, parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parts and other Triton functions that a function's own text names."""
    scope = function.fn.__globals__
    found = {name: parts.get(name) or scope[name] for name in _names(function) if name in scope}
    return {name: x for name, x in found.items() if name in parts or hasattr(x, "arg_names")}


@functools.cache
def _names(function: Function) -> set[str]:
    nodes = ast.walk(ast.parse(inspect.getsource(function.fn)))
    return {node.id for node in nodes if isinstance(node, ast.Name)}
