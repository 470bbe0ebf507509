"""Keeps the script from writing a checkpoint, and from changing a file that was there before."""

from __future__ import annotations

import builtins
import io
import os
import shutil
import stat
import sys
import zlib
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.base.types import Function
from autopatch.verify.recorder import link

_CACHES = {"__pycache__", ".cache", ".triton", ".nv"}
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR")
# For each audit event, which argument is the file that it destroys, and which the folder that it is relative to.
_DESTRUCTIVE = {"os.remove": (0, 1), "os.rename": (1, 3), "os.truncate": (0, None), "open": (0, None)}


def protect(_builtins: ModuleType) -> None:
    builtins.open = io.open = _Open(io.open)
    sys.addaudithook(_stop_before_destroying)


def _users_file(file: Any) -> str | None:
    """Returns a file's real path if it is non-empty, older than this verify command and in no cache; else None."""
    with suppress(OSError, TypeError, ValueError):
        path = os.path.realpath(os.fsdecode(file))
        facts = os.stat(path)
        if not stat.S_ISREG(facts.st_mode) or not facts.st_size or facts.st_ctime >= link.job().began_at:
            return None
        caches = (os.path.realpath(os.environ[name]) + os.sep for name in _CACHE_VARIABLES if os.environ.get(name))
        is_cache = path.startswith(tuple(caches)) or not _CACHES.isdisjoint(path.split(os.sep))
        return None if is_cache else path
    return None


class _Open:
    """Replaces ``open``, and redirects writes to a user's file to a copy. It is a class so as to bind no ``self``."""

    def __init__(self, original: Function) -> None:
        self.__wrapped__ = original

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "x" not in mode and (path := _users_file(file)):
            name = f"{zlib.crc32(os.fsencode(path)):x}-{os.path.basename(path)[-100:]}"
            copy = os.path.join(link.job().folder, "copy-of-" + name)
            if ("a" in mode or "+" in mode) and "w" not in mode and not os.path.exists(copy):
                with self.__wrapped__(path, "rb") as source, self.__wrapped__(copy, "wb") as destination:
                    shutil.copyfileobj(source, destination)
            file = copy if "w" in mode or os.path.exists(copy) else file
        return self.__wrapped__(file, mode, *args, **kwargs)


def _stop_before_destroying(event: str, args: tuple[Any, ...]) -> None:
    if event not in _DESTRUCTIVE or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    # A file that is moved away is lost to the user too.
    for position, folder in [_DESTRUCTIVE[event], *[(0, 2)] * (event == "os.rename")]:
        file = args[position]
        if folder is not None and args[folder] not in (None, -1):
            file = os.path.join(f"/proc/self/fd/{args[folder]}", os.fsdecode(file))
        if path := _users_file(file):
            link.stop(f"it was about to change or remove {path}")


def stop_before_saving(original: Function) -> Function:
    """Wraps a save function to stop the run, except for a new file before the first step, which is likely data."""

    @wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        file = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
        if name is not None and (link.has_sent("step") or _users_file(name)):
            link.stop("it was about to save" + (f" {name}" if name is file else " to a file"))
        return original(*args, **kwargs)

    return save


def stop_instead(original: Function) -> Function:
    """Wraps a checkpoint function to stop the run instead of saving."""

    @wraps(original)
    def save(*_args: Any, **_kwargs: Any) -> Any:
        link.stop(f"it was about to save, in {original.__qualname__}")

    return save
