"""A tensor whose values are worked out only if someone needs them.

A kernel that knows what such a tensor stands for never builds it. Any other code gets what stock would have given.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# Autograd takes these apart into views and copies. Under inference mode they arrive whole.
_COMPOSITES = (aten.to, aten.reshape, aten.flatten, aten.contiguous)
_Kind = TypeVar("_Kind", bound="Deferred")


def shaped(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Deferred(Tensor):  # type: ignore[misc]
    """It works below autograd, so its views, hooks and gradients are torch's own."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _form: Tensor
    _build: Callable[[], Tensor] | None
    _values: Tensor | None
    _family: list[weakref.ref[Deferred]]
    _process: int

    def __new__(cls: type[_Kind], form: Tensor, device: torch.device, build: Callable[[], Tensor]) -> _Kind:
        """``form`` is a meta tensor with the shape, strides and dtype of what ``build`` gives."""
        self: _Kind = Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)  # an error, not a crash, in C++ code that goes past operators
        self._form, self._build, self._values, self._family = form, build, None, [weakref.ref(self)]
        self._process = os.getpid()
        return self

    @property
    def is_pending(self) -> bool:
        return self._build is not None

    def resolved(self) -> Tensor:
        """The values, outside autograd."""
        if self._values is None:
            # All at once: a later write to one of them must not reach a copy that was taken before it.
            family, self._family[:] = self._family[:], []
            try:
                for reference in family:
                    if (member := reference()) is not None and member._build is not None:
                        member._run(member._build)
            except BaseException:
                self._family[:] = family
                raise
        assert self._values is not None
        return self._values

    def peek(self) -> Tensor:
        """The values, in a way that leaves it pending."""
        build = self._build
        if build is None:
            return self.resolved()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if isinstance(build, partial) and build.func is _on_values:
                return _on_values(*tree_map_only(Deferred, Deferred.peek, build.args))
            return build()

    def twin(self) -> Tensor:
        """What may stand for it in a trial of a kernel."""
        return self.peek().detach()

    def _run(self, build: Callable[[], Tensor]) -> None:
        with (
            torch.inference_mode(self.is_inference()),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            nullcontext() if self._process == os.getpid() else _on_one_thread(),
        ):
            self._values, self._build = build(), None

    def derived(self: _Kind, form: Tensor, operator: Any, args: Any, kwargs: dict[str, Any]) -> _Kind:
        """The result of an operator on this tensor, deferred as well."""
        with self._mode_for(operator):
            result = type(self)(form, self.device, partial(_on_values, operator, args, kwargs))
        result._family, result._process = self._family, self._process
        self._family.append(weakref.ref(result))
        return result

    def _mode_for(self, operator: Any) -> Any:
        """A view is an inference tensor if its base is one, whatever mode it is taken in."""
        differs = operator.is_view and self.is_inference() != torch.is_inference_mode_enabled()
        return torch.inference_mode(self.is_inference()) if differs else nullcontext()

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        """For an operator whose first argument is this tensor. None if it needs the values."""
        return self.derived(self._form, operator, args, kwargs) if operator is aten.detach.default else None

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if isinstance(first, Deferred) and first.is_pending:
            if operator.overloadpacket in _COMPOSITES:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            result = first.defer(operator, args, kwargs)
            if result is not None:
                return result
        output = _on_values(operator, args, kwargs)
        if operator is aten.detach.default:  # torch.compile relies on its keeping the type
            with first._mode_for(operator):
                return first.__tensor_unflatten__({"_inner": output}, None, None, None)
        if torch.Tag.inplace_view in operator.tags:  # such as squeeze_, which changes our own shape
            return return_and_correct_aliasing(operator, args, kwargs, output)
        return output

    def plain(self) -> Tensor:
        """An ordinary tensor with the same memory and history."""
        self.resolved()
        return aten.alias(self)

    # To torch.compile it is a wrapper around its values.
    _inner = property(resolved)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_inner"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], _context: None, _shape: Any, _strides: Any) -> Deferred:
        values = inner["_inner"]
        self = cls(values, values.device, lambda: values)
        self._values, self._build = values, None
        return self

    def _stable_hash_for_caching(self) -> str:
        return repr((type(self).__name__, self.shape, self.stride(), self.dtype, self.device, self.requires_grad))

    def untyped_storage(self) -> Any:
        is_compiler = torch._guards.TracingContext.try_get() is not None  # it expects a wrapper to have its own
        return super().untyped_storage() if is_compiler else self.resolved().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolved().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """In a forked child, OpenMP would wait for ever for the threads of the parent."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Deferred, Deferred.resolved, (args, kwargs))
    return operator(*args, **kwargs)


def _through_plain(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.plain(), name)(*args, **kwargs)


# These read a tensor's memory without an operator.
for _name in (
    "numpy", "tolist", "data_ptr", "storage", "share_memory_", "__deepcopy__", "__dlpack__",
    "__repr__", "as_subclass",
):  # fmt: skip
    setattr(Deferred, _name, _through_plain(_name))


def _before_data_is_assigned(target: Tensor, source: Tensor) -> bool:
    """``target.data = source`` takes the source's storage without an operator, but first asks whether it may."""
    if isinstance(source, Deferred):
        torch._functionalize_unsafe_set(source, source.resolved())
    if isinstance(target, Deferred):
        target.resolved()
        target._values = source.resolved() if isinstance(source, Deferred) else source.detach()
    return bool(_MAY_ASSIGN._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source))


_MAY_ASSIGN = aten._has_compatible_shallow_copy_type.default
_library = torch.library.Library("aten", "IMPL")
_library.impl(_MAY_ASSIGN, _before_data_is_assigned, "PythonTLSSnapshot")  # only tensor subclasses have this key
