"""Reads an installed package's source to tell a trainer from a library of kernels.

Both ask whether CUDA is available. A trainer uses the answer to choose where its tensors go, and "cuda" works as such a
place. A library uses it to choose code that only a GPU can run. Nothing is imported or run to find out which it is.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

# Code with kernels of its own has paths that only a GPU can run. Code that knows Ascend finds the NPU by itself.
_DEVICE_SPECIFIC = (b"cpp_extension", b"torch_npu", b"torch.npu", b"npu_available")
_KERNELS = re.compile(
    rb"(?:import|from) +(?:triton|cupy|numba|pycuda|transformer_engine|[\w.]*_cuda)\b|torch\.ops\.(?!aten\b)"
)
_Branch = ast.If | ast.IfExp | ast.Assert
_COMPILED = (".so", ".pyd", ".cu", ".cubin", ".ptx")
_QUESTION = re.compile(rb"is_available|device_count|is_cuda|[\"']cuda")


@dataclass(frozen=True)
class _Source:
    mentions_cuda: bool = False
    is_device_specific: bool = False
    is_trainer: bool = False  # it chooses a device, insists on CUDA, or has a training loop
    choosers: frozenset[str] = frozenset()  # the functions that ask about CUDA only in order to choose a device


def is_trainer(file: str, module: str) -> bool:
    """Says whether a whole file of an installed package asks about CUDA as a training script does."""
    source = _read(file)
    if not source.mentions_cuda or source.is_device_specific:
        return False
    if source.is_trainer:
        return True
    folder, _, _ = file.rpartition(os.sep + module.partition(".")[0] + os.sep)
    return bool(folder) and _is_plain_trainer(os.path.join(folder, module.partition(".")[0]))


def choosers(file: str) -> frozenset[str]:
    """Returns the names of a file's functions, "<module>" among them, that ask about CUDA only to choose a device."""
    return _read(file).choosers


@cache
def _is_plain_trainer(package: str) -> bool:
    """Says whether some file of the package is a trainer's, and none has code for one kind of device."""
    files = []
    for folder, _, names in os.walk(package):
        if any(name.endswith(_COMPILED) for name in names):
            return False
        files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return not any(_read(file).is_device_specific for file in files) and any(_read(file).is_trainer for file in files)


@cache
def _read(file: str) -> _Source:
    try:
        with open(file, "rb") as stream:
            text = stream.read()
    except (OSError, ValueError):
        return _Source()
    if b"torch" not in text and b"cuda" not in text and b".backward(" not in text:
        return _Source()
    tree = _parse(text) if b"cuda" in text and _QUESTION.search(text) else ast.Module([], [])
    branches = [node for node in ast.walk(tree) if isinstance(node, _Branch)]
    has_loop = b".step(" in text and bool(re.search(rb"^[^#>\n]*\.backward\(", text, re.MULTILINE))
    has_kernels = _KERNELS.search(text) or any(map(_imports_for_cuda, branches))
    return _Source(
        mentions_cuda=b"cuda" in text.lower(),
        is_device_specific=bool(has_kernels) or any(word in text for word in _DEVICE_SPECIFIC),
        is_trainer=has_loop or any(_chooses_device(node) or _insists(node) for node in branches),
        choosers=frozenset()
        if not branches or re.search(rb"(?<![a-z])npu(?![a-z])", text)
        else _choosers(tree, has_loop),
    )


def _parse(text: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as for an invalid escape in a string
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])


def _choosers(tree: ast.Module, has_loop: bool) -> frozenset[str]:
    def is_choice(branch: _Branch) -> bool:
        return _chooses_device(branch) or (has_loop and _insists(branch))  # a kernel may insist on CUDA too

    only_chooses: dict[str, bool] = {}
    for scope in ast.walk(tree):
        if isinstance(scope, (ast.Module, ast.ClassDef, ast.FunctionDef)):
            nodes, name = list(_own_nodes(scope)), getattr(scope, "name", "<module>")
            tests = [node.test for node in nodes if isinstance(node, _Branch) and is_choice(node)]
            if questions := set(filter(_is_question, nodes)):
                is_chooser = questions <= {node for test in tests for node in ast.walk(test)}
                only_chooses[name] = only_chooses.get(name, True) and is_chooser
    return frozenset(name for name, is_chooser in only_chooses.items() if is_chooser)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes that run in a scope's own frame, which include the defaults of the functions that it defines."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.FunctionDef):
            yield from ast.walk(child.args)
        elif not isinstance(child, ast.ClassDef):
            yield child
            yield from _own_nodes(child)


def _is_question(node: ast.AST) -> bool:
    """Says whether this is ``cuda.is_available``, ``cuda.device_count``, ``x.is_cuda`` or a test for "cuda"."""
    if isinstance(node, ast.Compare):
        return any(_is_name_of(part, "cuda") for part in ast.walk(node))
    if not isinstance(node, ast.Attribute):
        return False
    owner = getattr(node.value, "attr", None) or getattr(node.value, "id", None)
    return node.attr == "is_cuda" or (owner == "cuda" and node.attr in ("is_available", "device_count"))


def _asks(test: ast.expr) -> bool:
    return any(map(_is_question, ast.walk(test)))


def _asks_for_a_gpu(test: ast.expr) -> bool:
    """Says whether a test asks if there is a GPU, and not where some tensor is."""
    return any(_is_question(node) and getattr(node, "attr", "is_cuda") != "is_cuda" for node in ast.walk(test))


def _all_nodes(branch: ast.AST | Sequence[ast.AST]) -> list[ast.AST]:
    return [node for root in (branch if isinstance(branch, Sequence) else [branch]) for node in ast.walk(root)]


def _is_name_of(node: ast.AST, device: str) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.partition(":")[0] == device


def _names(nodes: list[ast.AST], device: str) -> bool:
    """Says whether the nodes name this device, with or without an index, other than to compare something with it."""
    compared = {part for node in nodes if isinstance(node, ast.Compare) for part in ast.walk(node)}
    return any(_is_name_of(node, device) and node not in compared for node in nodes)


def _chooses_device(branch: _Branch) -> bool:
    """Says whether a branch picks "cuda" or "cpu", or moves something to CUDA if it is there."""
    if isinstance(branch, ast.Assert) or _imports_for_cuda(branch):
        return False
    then, otherwise = _all_nodes(branch.body), _all_nodes(branch.orelse)
    if any(_names(one, "cuda") and _names(other, "cpu") for one, other in ((then, otherwise), (otherwise, then))):
        return True
    if not _asks_for_a_gpu(branch.test):
        return False
    for node in then + otherwise:
        called = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
        if called in ("cuda", "set_device") or (called in ("to", "device") and _names(_all_nodes(node), "cuda")):
            return True
        is_device = isinstance(node, ast.Assign) and "dev" in ast.unparse(node.targets[0]).lower()
        if (is_device or isinstance(node, ast.Return)) and _names(_all_nodes(node), "cuda"):
            return True
    return False


def _insists(branch: _Branch) -> bool:
    """Says whether a branch ends the program if there is no CUDA. An ImportError is left for an importer to catch."""
    if isinstance(branch, ast.IfExp) or not _asks_for_a_gpu(branch.test):
        return False
    if isinstance(branch, ast.Assert):
        return True
    is_negated = re.match(r"not |.*(== 0|< \d+)$", ast.unparse(branch.test))
    without_cuda = branch.body if is_negated else branch.orelse
    last = ast.unparse(without_cuda[-1]) if without_cuda else ""
    return bool(re.match(r"raise (?!ImportError|ModuleNotFoundError)|(sys\.)?exit\(", last))


def _imports_for_cuda(branch: _Branch) -> bool:
    """Says whether a branch imports something, other than torch or the standard library, depending on CUDA."""
    if not isinstance(branch, ast.If) or not _asks(branch.test):
        return False
    modules = [alias.name for node in ast.walk(branch) if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + str(node.module) for node in ast.walk(branch) if isinstance(node, ast.ImportFrom)]
    return any(name.partition(".")[0] not in {"torch", *sys.stdlib_module_names} for name in modules)
