"""Evaluates bash's integer arithmetic, as far as Python's grammar for it is the same."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * _divide(a, b), ast.Pow: lambda a, b: pow(a, b, 2**64),
    ast.LShift: lambda a, b: a << b % 64, ast.RShift: lambda a, b: a >> b % 64,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


def evaluate(expression: str | None, variable: Callable[[str], str | None]) -> int | None:
    """Returns None if the expression, or a variable in it, is unknown or has a form that is not handled."""

    def of_text(text: str | None) -> int:
        # Bash binds a minus sign more tightly than a power, and Python does not.
        if text is None or re.search(r"#|\+\+|--|(?:^|[^\w)\s])\s*-\s*[\w(].*\*\*", text):
            raise ValueError
        text = " ".join(text.replace("&&", " and ").replace("||", " or ").split())
        return of(ast.parse(text or "0", mode="eval").body)

    def of(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name):
                result = of_text(variable(name))
            case ast.UnaryOp(op, operand):
                result = _OPERATORS[type(op)](of(operand))
            case ast.BinOp(left, op, right):
                result = _OPERATORS[type(op)](of(left), of(right))
            case ast.Compare(left, [comparison], [right]):
                result = _OPERATORS[type(comparison)](of(left), of(right))
            case ast.BoolOp(op, values):
                result = (all if isinstance(op, ast.And) else any)(map(of, values))
            case _:
                raise ValueError
        return (result + 2**63) % 2**64 - 2**63

    try:
        return of_text(expression)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
        return None
