"""Traces a layer's code into a ``torch.fx`` graph, with guards on the attributes and globals that the code read."""

from __future__ import annotations

import builtins
import dis
import types
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

PLAIN = (type(None), bool, int, float, str, torch.dtype)  # the types that a trace treats as constants
# Maps each of our wrappers to the model's own function. functools.wraps would copy an attribute to others' wrappers.
STOCK_OF: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_ABSENT = object()
_PURE_BUILTINS = {
    "abs", "bool", "float", "getattr", "hasattr", "int", "len", "list", "max", "min", "range", "tuple", "zip",
}  # fmt: skip
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class NotStandard(Exception):
    """Raised when a layer is not the standard one. The message says why, and the report shows it."""


class Opaque:
    """Stands for an argument that differs from call to call. Code that looks at it cannot be traced."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise NotStandard(f"it uses {self._name}")

    __bool__ = __eq__ = __ne__ = __getattr__ = _refuse


class Trace:
    """The graph of one run of a function on proxies, and the guards under which it holds.

    It keeps no reference to a layer, so it serves every layer that passes its guards.
    """

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[tuple[str, ...], Any] = {}  # guards on the layer's attributes, by path
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._inputs: dict[str, fx.Proxy] = {}

    def tensor(self, name: str) -> fx.Proxy:
        """Returns the proxy for the graph's input of this name."""
        if name not in self._inputs:
            self._inputs[name] = fx.Proxy(self.graph.create_node("placeholder", name), self._tracer)
        return self._inputs[name]

    def layer(self, layer: Any) -> Any:
        """Returns a proxy for ``self``. The layer's tensors become inputs of the graph, such as "self.weight"."""
        return _LayerProxy(self, layer, ())

    def run(self, function: Any, *args: Any, **kwargs: Any) -> None:
        """Records the operations of a call in the graph. Raises ``NotStandard`` if it cannot be traced."""
        try:
            self.graph.output(self._tracer.create_arg(self.checked(function)(*args, **kwargs)))
        except NotStandard:
            raise
        except Exception:
            raise NotStandard("it branches on a tensor, or is more than a fixed list of operations") from None

    def admits(self, layer: Any) -> bool:
        """Says whether all guards hold, for this layer's attributes and for the globals as they are now."""
        for path, expected in self.attributes.items():
            value = layer
            for name in path:
                value = getattr(value, name, _ABSENT)
            if _guard_value(value) != expected:
                return False
        return all(stock(names.get(name)) is value for names, name, value in self._globals.values())

    def checked(self, function: Any) -> Any:
        """Returns the function without our wrappers, and guards the globals that it reads.

        Raises ``NotStandard`` if its bytecode has side effects, or reads state, that the graph would not show.
        """
        function = stock(function)
        if _is_torch_or_math(function):
            return function
        if type(function) is not types.FunctionType or {"__wrapped__", "_autopatch_rule"} & vars(function).keys():
            raise NotStandard("other code has wrapped or replaced it")
        if function.__closure__:
            raise NotStandard("it calls a parent class, or is a closure")
        instructions = list(_instructions(function.__code__))
        for previous, instruction in pairwise(instructions[:1] + instructions):
            name = instruction.argval
            if instruction.opname == "IS_OP" and previous.opname != "LOAD_CONST":  # silently false for a proxy
                raise NotStandard("it compares objects with is")
            if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME"):
                raise NotStandard(f"it sets or imports {name}")
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and name.startswith(("is_", "get_", "rand")):
                if name != "is_causal":
                    raise NotStandard(f"it uses {name}")
            elif instruction.opname == "LOAD_GLOBAL" and (id(function.__globals__), name) not in self._globals:
                self._check_global(function.__globals__, name)
        return function

    def _check_global(self, names: dict[str, Any], name: str) -> None:
        value = stock(names.get(name))
        self._globals[id(names), name] = names, name, value
        if name not in names:
            is_known = name in _PURE_BUILTINS or (
                isinstance(getattr(builtins, name, None), type) and name.endswith("Error")
            )
        elif isinstance(value, types.ModuleType):
            is_known = value.__name__.partition(".")[0] in ("torch", "math")
        else:
            is_known = isinstance(value, PLAIN) or (callable(value) and bool(self.checked(value)))
        if not is_known:
            raise NotStandard(f"it uses {name}")

    @property
    def used_inputs(self) -> list[str]:
        return [name for name, proxy in self._inputs.items() if proxy.node.users]

    def nodes(self, *names: str) -> list[fx.Node]:
        return [node for node in self.graph.nodes if operation(node) in names]

    def require_only(self, operations: Collection[str], *, slices_channels: bool = False) -> None:
        """Raises ``NotStandard`` if the graph has any other operation, or an index or ``//`` with a constant beyond 4.

        The numerical check has small inputs of moderate size, so it would miss what only long sequences or large values
        show. ``slices_channels`` allows any index into the last dimension.
        """
        for node in self.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            name = operation(node)
            if name not in operations:
                raise NotStandard(f"it uses {name}")
            index = node.args[1] if name in ("getitem", "floordiv") else ()
            if slices_channels and isinstance(index, tuple) and index and (index[0] is ... or len(index) == 4):
                index = index[:-1]
            bounds: list[Any] = []
            fx.node.map_aggregate(index, bounds.append)
            if any(type(bound) is int and abs(bound) > 4 for bound in bounds):
                raise NotStandard("it treats some positions or lengths apart")

    def evaluate(self, inputs: Mapping[str, Any], instead: Mapping[fx.Node, Any] | None = None) -> dict[Any, Any]:
        """Runs the graph, and returns every node's value, with the result under the key ``None``.

        ``instead`` maps some nodes to functions to call in their place.
        """
        values: dict[Any, Any] = {}
        for node in self.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if instead and node in instead:
                values[node] = instead[node](*args, **kwargs)
            elif node.op == "placeholder":
                values[node] = inputs.get(node.target)
            elif node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            elif node.op == "call_function":
                values[node] = node.target(*args, **kwargs)
            else:
                values[None] = args[0]
        return values


def operation(node: fx.Node) -> str:
    """Returns a node's operation: "mul" for ``x.mul(y)``, ``torch.mul(x, y)`` or ``x * y``; "shape" for ``x.shape``."""
    if node.op in ("placeholder", "output"):
        return ""
    return str(node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target))


def stock(function: Any) -> Any:
    """Returns the function that one of our kernel wrappers has replaced. Anything else passes through."""
    return STOCK_OF.get(function, function) if type(function) is types.FunctionType else function


def has_hooks(layer: nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return any(getattr(layer, kind) or getattr(everywhere, f"_global{kind}") for kind in _HOOKS)


def _is_torch_or_math(function: Any) -> bool:
    is_function = isinstance(function, types.FunctionType | types.BuiltinFunctionType)
    return is_function and (function.__module__ or "").startswith(("torch._C", "torch.nn.functional", "math"))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _guard_value(value: Any) -> Any:
    """Returns what a trace may have learnt from a value, in a form that can be compared and keeps no layer alive."""
    if isinstance(value, PLAIN) or value is _ABSENT:
        return value
    if isinstance(value, Tensor):
        return Tensor, value.shape
    if isinstance(value, nn.Module):
        return type(value), has_hooks(value), "forward" in vars(value), type(value).forward
    if isinstance(value, types.MethodType):
        return types.MethodType, stock(value.__func__)
    if isinstance(value, tuple) and all(isinstance(item, PLAIN) for item in value):
        return value
    return value if isinstance(value, types.FunctionType | types.BuiltinFunctionType) else (type(value),)


def call_child(layer: nn.Module, path: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
    """Calls the submodule at ``path``. In a graph, it stands for a submodule that was not traced through."""
    for name in path:
        layer = getattr(layer, name)
    return layer(*args, **kwargs)


class _LayerProxy:
    """A proxy for a layer, which reads attributes from the real one and records each as a guard."""

    def __init__(self, trace: Trace, layer: Any, path: tuple[str, ...]) -> None:
        self.__trace, self.__layer, self.__path = trace, layer, path

    def __getattr__(self, name: str) -> Any:
        trace, path, value = self.__trace, (*self.__path, name), getattr(self.__layer, name, _ABSENT)
        trace.attributes[path] = _guard_value(value)
        if value is _ABSENT:
            raise AttributeError(name)
        if isinstance(value, Tensor):
            return trace.tensor(".".join(("self", *path)))
        if isinstance(value, types.MethodType) and value.__self__ is self.__layer:
            return types.MethodType(trace.checked(value.__func__), self)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return trace.checked(value)
        return value if _guard_value(value) is value else _LayerProxy(trace, value, path)

    def __bool__(self) -> bool:
        raise NotStandard(f"it uses {'.'.join(self.__path)}")

    __eq__ = __ne__ = lambda self, _other: bool(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Traces a call of a submodule: SiLU as ``silu``, and any other as a call, so its hooks and adapters run."""
        trace, child = self.__trace, self.__layer
        if isinstance(child, nn.Module) and len(args) == 1 and not kwargs and (inner := _traced_as_silu(child)):
            trace.attributes.update({(*self.__path, *path): guard for path, guard in inner.attributes.items()})
            return nn.functional.silu(*args)
        return trace._tracer.create_proxy(
            "call_function", call_child, (trace.tensor("self"), self.__path, *args), kwargs
        )


def _traced_as_silu(child: nn.Module) -> Trace | None:
    """Returns the submodule's trace if all that it does is an out-of-place SiLU, or else None."""
    if has_hooks(child) or "forward" in vars(child) or child._modules or child._parameters:
        return None
    trace = Trace()
    try:
        trace.run(type(child).forward, trace.layer(child), trace.tensor("x"))
    except NotStandard:
        return None
    _, *steps, output = trace.graph.nodes
    is_one_step = [operation(step) for step in steps] == ["silu"] and output.args[0] is steps[0]
    return trace if is_one_step and not steps[0].kwargs.get("inplace") else None
