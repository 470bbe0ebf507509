"""Patches a module that ``python -m`` runs, after its definitions and before its main program."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection
from types import CodeType
from typing import Any

from autopatch._gate import GATE


def with_hook(name: str, source: str, filename: str, wanted: Collection[str]) -> CodeType:
    """Compiles a module, with a call to ``reached`` after the ``wanted`` definitions and before its main program."""
    tree = ast.parse(source, filename)
    definitions = [n for n, statement in enumerate(tree.body) if _binds(statement, wanted)]
    guards = [n for n, statement in enumerate(tree.body) if _is_main_guard(statement)]
    if definitions and (not guards or definitions[-1] > guards[-1]):
        position = definitions[-1] + 1
    else:
        position = guards[-1] if guards else len(tree.body)
    call = ast.parse(f"__import__({__name__!r}, fromlist=['reached']).reached({name!r}, globals())").body[0]
    line = tree.body[min(position, len(tree.body) - 1)].lineno if tree.body else 1
    tree.body.insert(position, ast.increment_lineno(call, line - 1))
    return compile(tree, filename, "exec", dont_inherit=True)


def reached(name: str, names: dict[str, Any]) -> None:
    """Patches the running module, whose globals are ``names``. The code that ``with_hook`` inserts calls this."""
    module: Any = sys.modules.get(names["__name__"])
    if getattr(module, "__dict__", None) is not names:  # runpy.run_module keeps it out of sys.modules
        module = type("Namespace", (), {})()
        module.__dict__ = names
    if GATE.listener is not None:
        GATE.listener.patch_main(name, module)


def _is_main_guard(statement: ast.stmt) -> bool:
    test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
    return test in ("__name__ == '__main__'", "'__main__' == __name__")


def _binds(node: ast.AST, wanted: Collection[str]) -> bool:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return node.name in wanted
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in wanted
    if isinstance(node, ast.Name):
        return node.id in wanted and isinstance(node.ctx, ast.Store)
    return any(_binds(child, wanted) for child in ast.iter_child_nodes(node))
