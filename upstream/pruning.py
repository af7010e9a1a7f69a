"""Cuts top-level statements out of a module's text, and leaves the rest as it was written."""

import ast
import functools
from collections.abc import Callable, Collection


def without_unused(text: str, used_elsewhere: Collection[str]) -> str:
    """Keeps only the definitions that other files need, directly or not."""
    body = ast.parse(text).body
    kept = {node for node in body if not _bound(node) or _bound(node) & set(used_elsewhere)}
    while more := {x for x in body if x not in kept and _bound(x) & _used(*kept)}:
        kept |= more
    return _cut(text, body, kept)


def without_uses(text: str, is_unwanted: Callable[[ast.stmt], bool]) -> str:
    """Drops the unwanted statements, those that need them, and those that only they need."""
    body = ast.parse(text).body
    gone = set(filter(is_unwanted, body))
    while more := {x for x in body if x not in gone and _used(x) & _bound(*gone)}:
        gone |= more
    kept = set(body) - gone
    while orphans := {x for x in kept if _serves_only(x, set(body) - kept, kept)}:
        kept -= orphans
    return _cut(text, body, kept)


def _serves_only(node: ast.stmt, gone: set[ast.stmt], kept: set[ast.stmt]) -> bool:
    return bool(_bound(node) & _used(*gone)) and not _bound(node) & _used(*kept - {node})


def _cut(text: str, body: list[ast.stmt], kept: set[ast.stmt]) -> str:
    """A statement takes with it the comments above it, and the imports that it alone used."""
    if len(kept) == len(body):
        return text
    needless = _used(*body) - _used(*kept)
    lines, pieces, start, blank = text.splitlines(keepends=True), [], 0, ""
    for node in body:
        piece, start = "".join(lines[start : node.end_lineno]), node.end_lineno or 0
        code = piece.lstrip("\n")
        blank = max(blank, piece.removesuffix(code))  # a section keeps its gap
        if isinstance(node, ast.Import | ast.ImportFrom) and _bound(node) & needless:
            node.names = [alias for alias in node.names if _alias(alias) not in needless]
            code = f"{ast.unparse(node)}\n" if node.names else ""
        if node in kept and code:
            pieces.append(blank + code)
            blank = ""
    return "".join(pieces)


def _alias(alias: ast.alias) -> str:
    return (alias.asname or alias.name).partition(".")[0]


def _bound(*nodes: ast.stmt) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names |= set(map(_alias, node.names))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            variables = (x for x in ast.walk(node) if isinstance(x, ast.Name))
            names |= {x.id for x in variables if isinstance(x.ctx, ast.Store)}
    return names


def _used(*nodes: ast.stmt) -> set[str]:
    return set().union(*map(_used_by, nodes))


@functools.cache
def _used_by(node: ast.stmt) -> set[str]:
    """An argument counts, since it may name a fixture."""
    parts = list(ast.walk(node))
    arguments = {part.arg for part in parts if isinstance(part, ast.arg)}
    return arguments | {
        x.id for x in parts if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)
    }
