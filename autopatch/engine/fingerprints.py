"""Hashes the source of a function or a class into a fingerprint that is the same on every Python version.

Comments, layout, quotes, docstrings and annotations do not count.
Rule files store these, so never change how they are made.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
from typing import Any

ABSENT = "absent"
_IGNORED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}


def of_object(value: Any) -> str:
    """Returns the fingerprint of a function or class. Raises ``OSError`` or ``TypeError`` if it has no source."""
    return of_source(inspect.getsource(inspect.unwrap(value)))


def of_source(source: str) -> str:
    is_indented = source[:1].isspace()  # nested under an ``if``, as dedenting would change multi-line strings
    statement = ast.parse("if True:\n" * is_indented + source).body[0]
    node = statement.body[0] if is_indented and isinstance(statement, ast.If) else statement
    return hashlib.sha256(ascii(_normalized(node)).encode()).hexdigest()[:8]


def _normalized(node: object) -> object:
    if isinstance(node, list):
        return [_normalized(item) for item in node if not _is_no_op(item)]
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _normalized(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # some Pythons put empty strings between the fields
        return ["JoinedStr", _normalized([part for part in node.values if getattr(part, "value", None) != ""])]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _normalized(value)) for name, value in sorted(ast.iter_fields(node)) if name not in _IGNORED)
    return [type(node).__name__, *(field for field in fields if field[1] is not None and field[1] != [])]


def _is_no_op(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
