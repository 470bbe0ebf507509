"""Lets a rule treat every kind of method, and a property, as a plain function."""

from __future__ import annotations

import functools
import types
from typing import Any

from autopatch.rebind.slots import AttributeSlot, Slot, is_c_class

_FUNCTION_OF = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
}
_C_PROPERTIES = (types.GetSetDescriptorType, types.MemberDescriptorType)
_METHOD_MAKERS = (functools.partialmethod, functools.singledispatchmethod)


def is_descriptor(value: object) -> bool:
    return issubclass(type(value), tuple(_FUNCTION_OF))


def inner(value: Any) -> Any:
    """Returns the function inside a static method, class method or property, and any other object unchanged."""
    for kind, attribute in _FUNCTION_OF.items():
        if issubclass(type(value), kind):
            return getattr(value, attribute)
    return value


def stand_in(slot: Slot, raw: Any) -> Any:
    """Returns a plain function that behaves like the class attribute ``raw``, or None if none is needed.

    One is needed for a C constructor or property, an inherited method, and a ``partialmethod`` or
    ``singledispatchmethod``.
    """
    if not isinstance(slot, AttributeSlot) or not slot.in_class:
        return None
    if slot.key == "__new__" and slot.in_c_extension:
        from autopatch.rebind import c_classes

        return c_classes.native_constructor(slot.owner)
    owner, name, definer = slot.owner, slot.key, slot.definer()
    function: Any = None
    if definer not in (owner, None) and not is_c_class(definer):
        # Inherited: go through super(), so that mixins and later patches of the base class still run.
        if isinstance(raw, staticmethod):
            function = lambda *args, **kwargs: getattr(super(owner, owner), name)(*args, **kwargs)  # noqa: E731
        elif isinstance(raw, property):
            function = lambda self: getattr(super(owner, self), name)  # noqa: E731
        elif isinstance(raw, (types.FunctionType, classmethod)):

            def function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
                return getattr(super(owner, self), name)(*args, **kwargs)

    if isinstance(raw, _C_PROPERTIES):
        function = lambda self: raw.__get__(self)  # noqa: E731
    elif isinstance(raw, _METHOD_MAKERS):

        def function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return raw.__get__(self, type(self))(*args, **kwargs)

    if function is not None:
        function.__name__ = function.__qualname__ = name
        if callable(inner(raw)):
            functools.update_wrapper(function, inner(raw))
    return function


def bind_like(value: Any, like: Any, name: str) -> Any:
    """Returns ``value`` as the same kind of class attribute as ``like``: property, class method or static method."""
    if not callable(value):
        return value
    if isinstance(like, property):
        return type(like)(value, like.fset, like.fdel, like.__doc__)
    if isinstance(like, _C_PROPERTIES):
        return property(value, like.__set__, like.__delete__, like.__doc__)
    if isinstance(like, functools.cached_property):
        cached = functools.cached_property(value)
        cached.attrname = name
        return cached
    if isinstance(like, (classmethod, types.ClassMethodDescriptorType)):
        return classmethod(value)
    bound_before, binds_now = (hasattr(type(item), "__get__") for item in (like, value))
    if isinstance(like, (staticmethod, types.MethodType)) or (binds_now and not bound_before and callable(like)):
        return staticmethod(value)
    return value
