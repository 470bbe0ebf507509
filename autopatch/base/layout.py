"""Locates autopatch's own files, in a wheel or in a checkout, and tells installed files from a program's own."""

from __future__ import annotations

import os
import site
import sys

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _folder(in_wheel: str, in_checkout: str) -> str:
    inside = os.path.join(PACKAGE, in_wheel)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), in_checkout)


RULES = _folder("_rules", "rules")
SITE = _folder("_site", "sitecustomize_example")


def is_ours(module: str) -> bool:
    """Says whether the module that is loaded under this name is one of autopatch's files, as a stand-in is."""
    return str(getattr(sys.modules.get(module), "__file__", "")).startswith(PACKAGE + os.sep)


def is_installed(file: str) -> bool:
    """Says whether a file is the standard library's or pip's, and so not the program's own."""
    folders = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    in_environment = any(file.startswith(folder + os.sep) for folder in folders)
    return in_environment or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
