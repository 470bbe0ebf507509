"""Changes a class that is written in C, such as ``torch.device``, which ``setattr`` refuses to do.

Swapping such a class for a stand-in would break ``type(x) is cls``, pickling and torch's compilers.
So the class stays, and gets what CPython gives any other: an entry in its dict and, for ``__new__``,
the standard ``tp_new`` that calls that entry.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from typing import Any

_PY_TP_NEW = 65  # the slot's number in CPython's stable ABI
_TP_NEW_WORD = 39  # its position in PyTypeObject, in pointers; checked before every use
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
_NewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)
_native: dict[type, int] = {}


class _DefinedInPython:
    def __new__(cls) -> _DefinedInPython:
        return super().__new__(cls)


def _tp_new(cls: type) -> ctypes.c_void_p:
    field = ctypes.c_void_p.from_address(id(cls) + _TP_NEW_WORD * ctypes.sizeof(ctypes.c_void_p))
    if not field.value or field.value != _get_slot(cls, _PY_TP_NEW):
        raise TypeError(f"this interpreter does not allow the constructor of {cls.__name__} to be patched")
    return field


def native_constructor(cls: type) -> Callable[..., Any]:
    """Returns a class's C constructor as a function. Calling ``cls.__new__`` instead would re-enter the patch."""
    construct = _NewFunction(_native.setdefault(cls, _tp_new(cls).value or 0))

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs)

    return __new__


def set_attribute(cls: type, name: str, value: object) -> None:
    if name == "__new__":
        field = _tp_new(cls)
        native = _native.setdefault(cls, field.value or 0)
        # Only a patch is a staticmethod: anything else is the class's own entry coming back.
        field.value = _tp_new(_DefinedInPython).value if isinstance(value, staticmethod) else native
    gc.get_referents(vars(cls))[0][name] = value
    _modified(cls)
