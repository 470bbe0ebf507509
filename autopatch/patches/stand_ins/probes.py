"""Tells an import that a program needs from a probe, which only asks whether a package is there.

A probe is a call of ``find_spec``, or an import whose ImportError the program catches and survives.
"""

from __future__ import annotations

import ast
import importlib.util
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import dropwhile, takewhile
from types import FrameType

from autopatch.base import guards, layout

_PATCHES = os.path.join(layout.PACKAGE, "patches", "")
_STAND_INS = os.path.join(_PATCHES, "stand_ins", "")
FIND_SPEC_CODES = {inspect.unwrap(importlib.util.find_spec).__code__}  # and those of our wrappers of it


def prober(*, any_handler: bool = False) -> FrameType | None:
    """Returns the frame that probes for the module now being imported, or None if the import is no probe.

    With ``any_handler``, an ``except Exception`` makes it a probe anywhere in the program.
    """
    program = list(dropwhile(_is_machinery, _stack()))
    if not program:
        return None
    if is_find_spec():
        return program[0]
    if program[0].f_code.co_name == "<module>" and package_of(program[0]) == "torch":
        return program[0]  # torch needs none of these packages, and reading its source would slow every start
    is_near = True
    for frame in program:
        # torch.compile catches the error of an import that it traces, only in order to break the graph.
        if _is_machinery(frame) or frame.f_code.co_name == "IMPORT_NAME":
            continue
        # Further up the stack, an "except Exception" is about the whole program, and not about this import.
        if _is_guarded(frame.f_code.co_filename, frame.f_lineno, not is_near):
            return frame
        is_module = frame.f_code.co_name == "<module>"
        if any_handler and is_module and package_of(frame) == "__main__":
            break  # above it is only what started the script, such as a debugger or a notebook
        is_near = any_handler or (is_near and is_module)
    return None


def asker() -> FrameType | None:
    """Returns the nearest frame outside the import system."""
    return next(dropwhile(_is_machinery, _stack()), None)


def is_find_spec() -> bool:
    """Says whether the program is only looking for a module. Other finders call ``find_spec`` in real imports too."""
    outermost = list(takewhile(_is_machinery, _stack()))[-1]
    return outermost.f_code in FIND_SPEC_CODES or package_of(outermost) == "pkgutil"


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    """Says whether a frame is autopatch's, and passes an import on. The other patches ask for a library's sake."""
    file = str(frame.f_globals.get("__file__"))
    return file.startswith(_STAND_INS) or (file.startswith(layout.PACKAGE + os.sep) and not file.startswith(_PATCHES))


def _is_machinery(frame: FrameType) -> bool:
    is_finder = frame.f_code.co_name == "find_spec"
    return is_finder or _is_ours(frame) or package_of(frame) in ("importlib", "_frozen_importlib", "pkgutil")


@cache
def _is_guarded(file: str, line: int, by_name: bool) -> bool:
    return guards.is_guarded(_tree(file), line, by_name=by_name)


@lru_cache(maxsize=16)
def _tree(file: str) -> ast.AST:
    source = "".join(linecache.getlines(file))
    if file == "<string>" and not source and sys.argv[:1] == ["-c"]:
        source = sys.orig_argv[len(sys.orig_argv) - len(sys.argv)]
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was imported, or is not Python
        return ast.Module([], [])
