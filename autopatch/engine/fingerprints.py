"""A fingerprint of a function's or a class's source, the same on every Python.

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
    """Raises ``OSError`` or ``TypeError`` if there is no source."""
    return of_source(inspect.getsource(inspect.unwrap(value)))


def of_source(source: str) -> str:
    is_indented = source[:1].isspace()  # and dedenting would change a string of several lines
    statement = ast.parse("if True:\n" * is_indented + source).body[0]
    node = statement.body[0] if is_indented and isinstance(statement, ast.If) else statement
    return hashlib.sha256(ascii(_essence(node)).encode()).hexdigest()[:8]


def _essence(node: object) -> object:
    if isinstance(node, list):
        return [_essence(item) for item in node if not _says_nothing(item)]
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _essence(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # some Pythons put empty strings between the fields
        return ["JoinedStr", _essence([part for part in node.values if getattr(part, "value", None) != ""])]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _essence(value)) for name, value in sorted(ast.iter_fields(node)) if name not in _IGNORED)
    return [type(node).__name__, *(field for field in fields if field[1] is not None and field[1] != [])]


def _says_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
