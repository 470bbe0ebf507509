"""Changes a class that is written in C, such as ``torch.device``, which ``setattr`` refuses to do.

Swapping such a class for a stand-in would break ``type(x) is cls``, pickling and torch's compilers.
So the class stays, and gets what CPython gives any other: an entry in its dict and, for ``__new__``
and ``__str__``, the standard slot function that calls that entry.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from types import FunctionType
from typing import Any

# Each slot's number in CPython's stable ABI, and its position in PyTypeObject in pointers, which every use checks.
_SLOTS = {"__new__": (65, 39), "__str__": (70, 17)}
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
_NewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)
_native: dict[tuple[type, str], int] = {}


class _DefinedInPython:
    def __new__(cls) -> _DefinedInPython:
        return super().__new__(cls)

    def __str__(self) -> str:
        return ""


def _slot(cls: type, name: str) -> ctypes.c_void_p:
    number, word = _SLOTS[name]
    field = ctypes.c_void_p.from_address(id(cls) + word * ctypes.sizeof(ctypes.c_void_p))
    if not field.value or field.value != _get_slot(cls, number):
        raise TypeError(f"this interpreter does not allow {cls.__name__}.{name} to be patched")
    return field


def native_constructor(cls: type) -> Callable[..., Any]:
    """Returns a class's C constructor as a function. Calling ``cls.__new__`` instead would re-enter the patch."""
    construct = _NewFunction(_native.setdefault((cls, "__new__"), _slot(cls, "__new__").value or 0))

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs)

    return __new__


def set_attribute(cls: type, name: str, value: object) -> None:
    if name in _SLOTS:
        field = _slot(cls, name)
        native = _native.setdefault((cls, name), field.value or 0)
        # Only a patch is written in Python: anything else is the class's own entry coming back.
        is_patch = isinstance(value, staticmethod | FunctionType)
        field.value = _slot(_DefinedInPython, name).value if is_patch else native
    gc.get_referents(vars(cls))[0][name] = value
    _modified(cls)
