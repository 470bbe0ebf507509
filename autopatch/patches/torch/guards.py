"""Makes a script's guard, such as ``device.type == "cuda"``, take its CUDA branch on the chosen device.

The device keeps its real name. Only a read by the script that leads to a test for "cuda" gets "cuda" instead, as a
plain string: a subclass of ``str`` would break YAML, OmegaConf, ``torch.load`` and ``torch.compile``. ``call_sites``
tells what a read leads to. If the script stores the name or passes it on, the tests in its source file decide.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, wraps
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from autopatch.base import layout
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import call_sites, callers, runtime
from autopatch.patches.torch.call_sites import Site, Use
from autopatch.patches.torch.cpu import sides
from autopatch.patches.torch.names import WAS_CUDA


def _names(kind: str, text: object) -> bool:
    """Says whether ``text`` is a device of this kind, as "cuda", "cuda:" and "cuda:1" are of "cuda"."""
    return isinstance(text, str) and re.fullmatch(rf"{kind}(:\d*)?", text) is not None


# What a source file tests for


@dataclass
class _Tests:
    on_variables: set[str] = field(default_factory=set)  # which of "cuda" and "npu" it compares a stored name with
    beside_npu: set[int] = field(default_factory=set)  # the lines of conditions whose if/elif chain also tests "npu"


def _kinds(*nodes: ast.AST | None) -> set[str]:
    literals = [part.value for node in nodes if node for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return {kind for kind in ("cuda", "npu") if any(_names(kind, literal) for literal in literals)}


def _is_read(node: ast.AST) -> bool:
    """Says whether this is ``x.type`` or ``str(x)``, whose use its own call site shows."""
    is_text = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "str"
    return is_text or (isinstance(node, ast.Attribute) and node.attr == "type")


def _conditions(node: ast.If) -> Iterator[ast.expr]:
    yield node.test
    if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If):
        yield from _conditions(node.orelse[0])


def _source(file: str) -> str:
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(file))


@cache
def _tests_in(file: str) -> _Tests:
    tests, source = _Tests(), _source(file)
    try:
        nodes = list(ast.walk(ast.parse(source))) if re.search(r"""["'](cuda|npu)""", source) else []
    except (SyntaxError, ValueError):  # the file has changed since it was loaded
        nodes = []
    for node in nodes:
        match node:
            case ast.Compare(left, _, right) if not any(map(_is_read, [left, *right])):
                tests.on_variables |= _kinds(node)
            case ast.Call(ast.Attribute(text, "startswith"), prefixes) if not _is_read(text):
                tests.on_variables |= _kinds(*prefixes)
            case ast.MatchValue():
                tests.on_variables |= _kinds(node)
            case ast.Dict(keys) | ast.Set(keys):
                tests.on_variables |= _kinds(*keys) & {"cuda"}
            case ast.If():
                chain = list(_conditions(node))
                if any(_kinds(condition) == {"npu"} for condition in chain[1:]):
                    tests.beside_npu.update(range(node.test.lineno, (node.test.end_lineno or 0) + 1))
    return tests


# What a read gets


class _Either(str):
    """Is the real name, and also equals the CUDA name. It goes straight into a comparison, and so is never stored."""

    cuda: str
    key: str  # the one of the two names that a set or a dict finds it by

    def __eq__(self, other: object) -> bool:
        return other == self.cuda or str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)

    def __contains__(self, part: Any) -> bool:
        return part in self.cuda or super().__contains__(part)

    def startswith(self, *args: Any) -> bool:
        return self.cuda.startswith(*args) or super().startswith(*args)


@dataclass(frozen=True)
class _Reader:
    """Holds where a read is made, in a frame that runs or that torch.compile traces."""

    code: CodeType
    offset: int
    line: int | None
    module_globals: dict[str, Any]
    frame: FrameType | None = None

    def variable(self, name: str) -> Any:
        is_local = self.frame and name in (*self.code.co_varnames, *self.code.co_freevars, *self.code.co_cellvars)
        scope: Mapping[str, Any] = self.frame.f_locals if self.frame and is_local else self.module_globals
        return scope.get(name, vars(sys.modules["builtins"]).get(name))


def _module_of(value: Any) -> dict[str, Any]:
    """Returns the globals of the module that defines a function, a class or an object's class."""
    module = value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "builtins")))
    return vars(module) if module else {}


class _Names:
    """Chooses between a device's real name and its CUDA name."""

    def __init__(self) -> None:
        self.target, self.audience, self._backend = context.device(), callers.Audience(), runtime.backend()

    def answer(self, device: torch.device, real: str, has_index: bool, reader: _Reader) -> str:
        """Returns what the script gets for ``device.type`` or, with ``has_index``, for ``str(device)``."""
        site = call_sites.at(reader.code, reader.offset)
        if site is None or real.partition(":")[0] != self.target:
            return real
        cuda = real.replace(self.target, "cuda")
        if self.target == "cpu":
            if not sides.stands_for_cuda(device):
                return sys.intern(real) if sides.of_device(device) is sides.Side.HOST else real
            index = sides.index_of(device) if sides.of_device(device) else self._backend.current_device()
            cuda = f"cuda:{index}" if has_index and index is not None else "cuda"
            real = WAS_CUDA if sides.of_device(device) is sides.Side.DEVICE else real
        if site.use is Use.COMPARED:
            return self._compared(real, cuda, site, reader)
        if site.use is Use.INDEXED:  # "cpu:1" would be a device that no tensor is on
            return cuda if self.target == "cpu" else real
        return cuda if site.use is not Use.RECORDED and self._is_tested_later(site, reader) else real

    def _compared(self, real: str, cuda: str, site: Site, reader: _Reader) -> str:
        if any(_names("cuda", literal) for literal in site.literals):
            has_own_branch = self.target == "npu" and reader.line in _tests_in(reader.code.co_filename).beside_npu
            return real if has_own_branch else cuda
        if any(_names(f"(cpu|meta|{self.target})", literal) for literal in site.literals):
            return real
        either = _Either(real)
        either.cuda, either.key = cuda, cuda if self._is_tested_later(site, reader) else real
        return either

    def _is_tested_later(self, site: Site, reader: _Reader) -> bool:
        """Says whether a name that is stored or passed on may meet a test for "cuda", and none for the NPU."""
        modules = [vars(sys.modules["__main__"])]
        if site.callee and (callee := reader.variable(site.callee)) is not None:
            modules.append(_module_of(callee))
            if not self._is_script(modules[-1], reader):
                return False
        files = [module["__file__"] for module in modules if "__file__" in module and self._is_script(module, reader)]
        tested = set().union(*(_tests_in(file).on_variables for file in (reader.code.co_filename, *files)))
        return "cuda" in tested and self.target not in tested

    def _is_script(self, module: dict[str, Any], reader: _Reader) -> bool:
        file = module.get("__file__")
        if module is reader.module_globals or not isinstance(file, str):
            return module is reader.module_globals
        return self.audience.includes(_code_in(file), module)


@cache
def _code_in(file: str) -> CodeType:
    return compile("", file, "exec")


# The patches


class _Getter(property):
    """Is a property with the attributes by which torch and its compiler recognise the C getter that it replaces."""

    def __init__(self, function: Function, native: Any) -> None:
        super().__init__(function, native.__set__, native.__delete__)
        vars(self).update(__name__=native.__name__, __objclass__=native.__objclass__, __doc__=native.__doc__)


def _for_scripts(read: Function, edit: Function, audience: callers.Audience) -> Function:
    """Returns ``read``, with the result edited if the script is the caller. Libraries call it in their hottest code."""
    libraries: dict[int, CodeType] = {}  # by id, as hashing code is slow. The value keeps that id in use.
    get_frame = sys._getframe

    def getter(self: Any) -> Any:
        try:
            frame = get_frame(1)
        except ValueError:  # a thread of C++, such as autograd's
            return read(self)
        if id(code := frame.f_code) in libraries:
            return read(self)
        if code.co_filename.startswith(layout.PACKAGE + os.sep) or not audience.includes(code, frame.f_globals):
            libraries[id(code)] = code
            return read(self)
        return read(self) if call_sites.is_guard(frame) else edit(self, read(self), frame)

    return getter


def device_names(_torch: ModuleType) -> None:
    """Patches ``device.type`` and ``str(device)``. They are assigned directly, as a rule's call counter is too slow."""
    names = _Names()

    def named(read: Function, has_index: bool) -> Function:
        def edit(device: torch.device, real: str, frame: FrameType) -> str:
            reader = _Reader(frame.f_code, frame.f_lasti, frame.f_lineno, frame.f_globals, frame)
            return names.answer(device, real, has_index, reader)

        return _for_scripts(read, edit, names.audience)

    native = vars(torch.device)
    context.assign(torch.device, "__str__", named(native["__str__"], has_index=True))
    context.assign(torch.device, "type", _Getter(named(native["type"].__get__, has_index=False), native["type"]))


def tensor_device(_torch: ModuleType) -> None:
    """Makes the script's ``x.device`` remember that ``x`` is on the host, which on a CPU the device cannot show."""

    def edit(tensor: torch.Tensor, device: torch.device, _frame: FrameType) -> torch.device:
        if (side := sides.of(tensor)) in sides.ON_HOST:
            return sides.HOST_TENSORS_DEVICE
        return sides.UNMOVED_TENSORS_DEVICE if side is sides.Side.UNMOVED else device

    native = torch.Tensor.device
    getter = _for_scripts(native.__get__, edit, callers.Audience())
    context.assign(torch.Tensor, "device", _Getter(getter, native))


def never_compiled(eval_frame: ModuleType) -> None:
    """Keeps torch.compile from compiling the getters as frames of their own, when it meets them after a graph break."""
    if not hasattr(eval_frame, "FrameExecStrategy"):
        context.skip("this release of torch cannot be told so")
    code = _for_scripts(str, str, callers.Audience()).__code__
    skip = eval_frame.FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame.FrameExecStrategy(skip, skip))


def compiled_type(original: Function) -> Function:
    """Makes ``device.type`` in compiled code give its eager answer. Dynamo must not step into the patched getter."""
    names = _Names()

    @wraps(original)
    def attribute(self: Any, tx: Any, name: str) -> Any:
        if name == "type" and type(self.value) is torch.device:
            return _traced(names, self.value, False, tx)
        return original(self, tx, name)

    return attribute


def compiled_text(original: Function) -> Function:
    """Makes ``str(device)`` in compiled code give its eager answer."""
    names = _Names()

    @wraps(original)
    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_constant = (
            self.fn is str and len(args) == 1 and isinstance(args[0], torch._dynamo.variables.ConstantVariable)
        )
        if is_constant and type(args[0].value) is torch.device:
            return _traced(names, args[0].value, True, tx)
        return original(self, tx, args, kwargs)

    return call_function


def compiled_keys(original: Function) -> Function:
    """Lets compiled code find a device's name in a set, where older releases of Dynamo first compare the types."""

    @wraps(original)
    def are_equal(a: Any, b: Any) -> Any:
        return a == b if _Either in (type(a), type(b)) else original(a, b)

    return are_equal


def _traced(names: _Names, device: torch.device, has_index: bool, tx: Any) -> Any:
    name, offset = str(device) if has_index else device.type, tx.current_instruction.offset
    if offset is not None and names.audience.includes(tx.f_code, tx.f_globals):
        name = names.answer(device, name, has_index, _Reader(tx.f_code, offset, tx.lineno, tx.f_globals))
    constant = torch._dynamo.variables.ConstantVariable("")
    constant.value = name  # the constructor refuses an _Either
    return constant
