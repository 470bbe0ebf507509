"""Reads from a caller's bytecode what it is about to do with a value that it has asked for.

It follows the depth of the interpreter's stack through one expression. Anything that it does not recognise is ``KEPT``.
"""

from __future__ import annotations

import dis
import re
from bisect import bisect_right
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from types import CodeType, FrameType

_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_COMPARISONS = ("COMPARE_OP", "CONTAINS_OP")
_FORMATS = ("FORMAT_", "CONVERT_VALUE")
_RECORDS = (
    "BUILD_LIST", "BUILD_TUPLE", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_STRING", "LIST_APPEND", "MAP_ADD",
    "POP_TOP",
)  # fmt: skip
_PADDING = ("EXTENDED_ARG", "KW_NAMES", "NOP", "PRECALL")
# These pass the value on, or look something up by it, so that they tell nothing of its use.
_TRANSPARENT_CALLS = ("str", "getattr")
_TRANSPARENT_METHODS = ("get", "setdefault", "pop")


class Use(Enum):
    COMPARED = "compared"  # x == y, x in y, x.startswith(y)
    INDEXED = "indexed"  # f"{x}:{rank}"
    RECORDED = "recorded"  # formatted, dropped, or put in a list or a dict
    PASSED = "passed"  # f(x)
    KEPT = "kept"  # stored, returned, or used as a key


@dataclass(frozen=True)
class Site:
    use: Use
    literals: tuple[str, ...] = ()  # the strings in a comparison
    callee: str | None = None  # the variable with which a call starts: "torch" in torch.autocast(x)


@lru_cache(maxsize=4096)
def at(code: CodeType, offset: int) -> Site | None:
    """Returns the use of the value that an instruction yields, or None unless it is a read or a conversion to text."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    index = bisect_right([step.offset for step in steps], offset) - 1
    if dis.opname[code.co_code[offset]] == "PRECALL":  # Python 3.11 makes some calls one instruction early
        index += 1
    name = steps[index].opname
    is_conversion = name.startswith("CALL") and _callee(steps, index)[:1] in (["str"], ["getattr"])
    return _use(steps, index) if is_conversion or name.startswith(_ATTRIBUTE_LOADS + _FORMATS) else None


def is_guard(frame: FrameType) -> bool:
    """Says whether this may be a guard that torch.compile evaluates. It must read what the guard's C++ form will."""
    return "__name__" not in frame.f_globals


def is_own_read(frame: FrameType) -> bool:
    """Says whether the frame itself is reading a value, and not a guard or a C function that it has called."""
    return not is_guard(frame) and at(frame.f_code, frame.f_lasti) is not None


def _effect(step: dis.Instruction) -> int:
    if step.opname == "CALL" and "PRECALL" in dis.opmap:
        return -1 - (step.arg or 0)
    return dis.stack_effect(step.opcode, step.arg, jump=False)


def _expression(steps: list[dis.Instruction], end: int) -> list[dis.Instruction]:
    """Returns the instructions of the expression that ends at ``end``: the shortest run that pushes one value."""
    pushed = 0
    for start in range(end, -1, -1):
        pushed += _effect(steps[start])
        if pushed >= 1:
            return steps[start : end + 1]
    return []


def _callee(steps: list[dis.Instruction], call: int) -> list[str]:
    """Returns the parts of the dotted name that a call starts with."""
    names: list[str] = []
    for step in _expression(steps, call):
        if step.opname.startswith(_ATTRIBUTE_LOADS if names else _NAME_LOADS):
            names.append(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)
        elif step.opname != "PUSH_NULL":
            break
    return names


def _consumer(steps: list[dis.Instruction], index: int) -> int:
    """Returns the index of the instruction that takes the value of instruction ``index`` off the stack."""
    above = 0
    for later in range(index + 1, len(steps)):
        step = steps[later]
        above += _effect(step)
        is_pushed = step.opname.startswith(("LOAD_", "PUSH_", "BUILD_")) and step.opname not in _ATTRIBUTE_LOADS
        if above <= 0 or (later == index + 1 and not is_pushed) or step.opcode in dis.hasjrel:
            return later
    return len(steps) - 1


def _strings(steps: list[dis.Instruction]) -> tuple[str, ...]:
    constants = [step.argval for step in steps if step.opname == "LOAD_CONST"]
    items = [item for value in constants for item in (value if isinstance(value, tuple | frozenset) else [value])]
    return tuple(item for item in items if isinstance(item, str))


def _use(steps: list[dis.Instruction], index: int) -> Site:
    end = _consumer(steps, index)
    step, following = steps[end], steps[index + 1]
    if following.opname == "LOAD_CONST" and re.fullmatch(r":\d*", str(following.argval)):
        return Site(Use.INDEXED)
    if step.opname in _COMPARISONS:
        return Site(Use.COMPARED, _strings(_expression(steps, end)))
    if step.opname.startswith("STORE_") and "@py_assert" in str(step.argval):  # pytest stores each part of an assert
        return Site(Use.COMPARED)
    if step.opname in _ATTRIBUTE_LOADS and step.argval == "startswith":
        return Site(Use.COMPARED, _strings(steps[end : end + 2]))
    if step.opname.startswith(_FORMATS):
        formatted = _use(steps, end)
        return formatted if formatted.use in (Use.COMPARED, Use.INDEXED) else Site(Use.RECORDED)
    if step.opname == "BUILD_TUPLE" and steps[end + 1].opname in ("UNPACK_SEQUENCE", "RETURN_VALUE"):
        return Site(Use.KEPT)
    if step.opname in (*_RECORDS, "BINARY_ADD", "BINARY_MODULO") or step.argrepr in ("+", "%"):
        return Site(Use.RECORDED)
    if step.opname.startswith("CALL") and (callee := _callee(steps, end)):
        if callee == ["str"]:
            return _use(steps, end)
        if callee[0] not in _TRANSPARENT_CALLS and callee[-1] not in _TRANSPARENT_METHODS:
            return Site(Use.PASSED, callee=callee[0])
    return Site(Use.KEPT)
