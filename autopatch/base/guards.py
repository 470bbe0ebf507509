"""Reads from a module's syntax tree whether the program has a fallback for an import that fails."""

from __future__ import annotations

import ast
from collections.abc import Iterator

_IMPORT_ERRORS = frozenset({"ImportError", "ModuleNotFoundError"})
_ANY_ERROR = frozenset({"Exception", "BaseException"})
_EXITS = frozenset({"exit", "_exit", "quit"})


def is_guarded(tree: ast.AST, line: int, *, by_name: bool = False) -> bool:
    """Says whether an ImportError at this line is caught in its own scope, by code that then goes on.

    A handler that always raises or exits is no guard. With ``by_name``, neither is one that catches every error.
    """
    caught = _IMPORT_ERRORS if by_name else _IMPORT_ERRORS | _ANY_ERROR
    for node in reversed(list(_enclosing(tree, line))):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            return False
        if isinstance(node, ast.Try) and _spans(node.body, line):
            handler = next((each for each in node.handlers if _names(each.type) & caught), None)
            if handler is not None and not _gives_up(handler.body[-1]):
                return True
        elif isinstance(node, ast.With) and _spans(node.body, line):
            calls = (item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call))
            if any("suppress" in _names(call.func) and _names(ast.Tuple(call.args)) & caught for call in calls):
                return True
    return False


def _enclosing(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yields the nodes that contain a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno"):  # such as a case of a match statement
            yield from _enclosing(child, line)
        elif _spans([child], line):
            yield child
            yield from _enclosing(child, line)


def _spans(nodes: list[ast.AST] | list[ast.stmt], line: int) -> bool:
    return bool(getattr(nodes[0], "lineno", 0) <= line <= getattr(nodes[-1], "end_lineno", 0))


def _names(node: ast.expr | None) -> set[str]:
    """Returns the last part of each dotted name in an expression. A bare ``except`` counts as BaseException."""
    if node is None:
        return {"BaseException"}
    if isinstance(node, ast.Tuple):
        return set().union(*map(_names, node.elts))
    return {getattr(node, "id", None) or getattr(node, "attr", "")}


def _gives_up(last: ast.stmt) -> bool:
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return bool(_names(last.value.func) & _EXITS)
    if isinstance(last, ast.Assert):
        return isinstance(last.test, ast.Constant) and not last.test.value
    return isinstance(last, ast.Raise)
