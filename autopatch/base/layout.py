"""Locates the built-in rules and ``sitecustomize``: inside the package in a wheel, beside it in a checkout."""

from __future__ import annotations

import os

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _folder(in_wheel: str, in_checkout: str) -> str:
    inside = os.path.join(PACKAGE, in_wheel)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), in_checkout)


RULES = _folder("_rules", "rules")
SITE = _folder("_site", "sitecustomize_example")
