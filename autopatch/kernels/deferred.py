"""Deferred tensors: tensors with a shape, dtype and device, whose values are computed only on first use.

They let a patch skip a large intermediate, such as the logits or an attention mask, without rewriting the model. The
model passes the tensor along as usual. A kernel that knows what it stands for never computes it; any other operator
calls ``build`` and runs on the result, so unknown code gets the values that it would get unpatched.

    mask = Deferred(shaped(4096, 4096, dtype=torch.bool), device, build=make_mask)
    mask.shape, mask.detach()  # still pending: no memory is allocated
    mask.sum()                 # calls make_mask() once, and keeps the result

A subclass overrides ``defer`` to keep the results of more operators pending. Tensors that are derived from one another
in this way form a family, and are all computed as soon as one is needed.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten
# Autograd decomposes these into views and copies. Under inference mode they arrive undecomposed.
_COMPOSITES = (aten.to, aten.reshape, aten.flatten, aten.contiguous, aten.chunk, aten.movedim)
_Kind = TypeVar("_Kind", bound="Deferred")


def shaped(*shape: int, dtype: torch.dtype) -> Tensor:
    """Returns a meta tensor, which describes a deferred tensor's shape and dtype."""
    return torch.empty(shape, dtype=dtype, device="meta")


class Deferred(Tensor):
    """A tensor that is computed on first use.

    It intercepts operators in ``__torch_dispatch__``, below autograd, so views, hooks and gradients work as usual.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _form: Tensor  # a meta tensor
    _build: Callable[[], Tensor] | None  # None once it has run
    _materialized: Tensor | None
    _family: list[weakref.ref[Deferred]]  # one list for all that derive from the same tensor, oldest first
    _pid: int

    def __new__(cls: type[_Kind], form: Tensor, device: torch.device, build: Callable[[], Tensor]) -> _Kind:
        """Creates a pending tensor. ``form`` is a meta tensor with the shape, strides and dtype of ``build()``."""
        self: _Kind = Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)  # C++ code that takes the data pointer raises, not crashes
        self._form, self._build, self._materialized, self._family = form, build, None, [weakref.ref(self)]
        self._pid = os.getpid()
        return self

    @property
    def is_pending(self) -> bool:
        return self._build is not None

    def resolved(self) -> Tensor:
        """Returns the values as a tensor outside autograd, and computes them if they are pending."""
        if self._materialized is None:
            # Compute the whole family, or a later in-place write to one could leak into an earlier, pending copy.
            family, self._family[:] = self._family[:], []
            try:
                for reference in family:
                    if (member := reference()) is not None and member._build is not None:
                        member._run(member._build)
            except BaseException:
                self._family[:] = family
                raise
        assert self._materialized is not None
        return self._materialized

    def peek(self) -> Tensor:
        """Returns the values without keeping them, so that a pending tensor stays pending."""
        build = self._build
        if build is None:
            return self.resolved()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if isinstance(build, partial) and build.func is _call_materialized:
                return cast("Tensor", _call_materialized(*tree_map_only(Deferred, Deferred.peek, build.args)))
            return build()

    def copy_for_check(self) -> Tensor:
        """Returns a detached tensor with the same values, for ``--check`` to use. This one stays pending."""
        return self.peek().detach()

    def _run(self, build: Callable[[], Tensor]) -> None:
        with (
            torch.inference_mode(self.is_inference()),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            nullcontext() if self._pid == os.getpid() else _on_one_thread(),
        ):
            self._materialized, self._build = build(), None

    def derived(self: _Kind, form: Tensor, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> _Kind:
        """Returns the result of ``operator`` as a pending tensor of the same family, with the metadata of ``form``."""
        with self._mode_for(operator):
            result = type(self)(form, self.device, partial(_call_materialized, operator, args, kwargs))
        result._family, result._pid = self._family, self._pid
        self._family.append(weakref.ref(result))
        return result

    def _mode_for(self, operator: OpOverload) -> AbstractContextManager[object]:
        """Returns the context in which to create a result: a view is an inference tensor only if its base is one."""
        differs = operator.is_view and self.is_inference() != torch.is_inference_mode_enabled()
        return torch.inference_mode(self.is_inference()) if differs else nullcontext()

    def defer(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        """Returns the pending result of an operator whose first tensor is ``self``, or None to compute it now."""
        return self.derived(self._form, operator, args, kwargs) if operator is aten.detach.default else None

    @classmethod
    def __torch_dispatch__(cls, operator: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if operator is aten.cat.default and first:
            first = first[0]
        if isinstance(first, Deferred) and first.is_pending:
            if operator.overloadpacket in _COMPOSITES:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            result = first.defer(operator, args, kwargs)
            if result is not None:
                return result
        output = _call_materialized(operator, args, kwargs)
        if operator is aten.detach.default:  # torch.compile relies on detach keeping the subclass
            with first._mode_for(operator):
                return first.__tensor_unflatten__({"_inner": output}, None, None, None)
        if torch.Tag.inplace_view in operator.tags:  # such as squeeze_, which must change the wrapper's shape too
            return return_and_correct_aliasing(operator, args, kwargs, output)
        return output

    def plain(self) -> Tensor:
        """Returns an ordinary tensor with the same memory and autograd history."""
        self.resolved()
        alias: Tensor = aten.alias(self)
        return alias

    # torch.compile sees a wrapper subclass with one inner tensor, the computed values.
    _inner = property(resolved)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_inner"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], _context: None, _shape: Any, _strides: Any) -> Deferred:
        values = inner["_inner"]
        self = cls(values, values.device, lambda: values)
        self._materialized, self._build = values, None
        return self

    def _stable_hash_for_caching(self) -> str:
        return repr((type(self).__name__, self.shape, self.stride(), self.dtype, self.device, self.requires_grad))

    def untyped_storage(self) -> torch.UntypedStorage:
        is_compiler = torch._guards.TracingContext.try_get() is not None  # it needs the wrapper's own storage
        return super().untyped_storage() if is_compiler else self.resolved().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolved().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Limits torch to one thread. In a forked child, OpenMP would wait forever for the parent's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _call_materialized(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Deferred, Deferred.resolved, (args, kwargs))
    return operator(*args, **kwargs)


def _through_plain(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.plain(), name)(*args, **kwargs)


# These methods read a tensor's memory without dispatching an operator.
for _name in (
    "numpy", "tolist", "data_ptr", "storage", "share_memory_", "__deepcopy__", "__dlpack__",
    "__repr__", "as_subclass",
):  # fmt: skip
    setattr(Deferred, _name, _through_plain(_name))


def _before_data_is_assigned(target: Tensor, source: Tensor) -> bool:
    """Computes deferred tensors before ``target.data = source``, and makes the assignment reach their values.

    That statement takes the source's storage directly. The compatibility check that this function overrides is the only
    operator that it dispatches.
    """
    if isinstance(source, Deferred):
        torch._functionalize_unsafe_set(source, source.resolved())
    if isinstance(target, Deferred):
        target.resolved()
        target._materialized = source.resolved() if isinstance(source, Deferred) else source.detach()
    return bool(_SHALLOW_COPY_CHECK._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source))


_SHALLOW_COPY_CHECK = aten._has_compatible_shallow_copy_type.default
_library = torch.library.Library("aten", "IMPL")
# Only tensor subclasses have this dispatch key, so ordinary tensors are unaffected.
_library.impl(_SHALLOW_COPY_CHECK, _before_data_is_assigned, "PythonTLSSnapshot")
