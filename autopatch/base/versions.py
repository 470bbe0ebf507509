"""Finds and checks package versions. That of the imported code wins over that of the copy that pip installed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from autopatch.base.errors import Missing, RuleProblem, Skipped, Wait


def _module_name(package: str) -> str | None:
    spellings = (package, package.replace("-", "_"), package.replace("-", "."))
    return next((name for name in spellings if sys.modules.get(name) is not None), None)


def is_imported(package: str) -> bool:
    return _module_name(package) is not None


def of_module(parts: Sequence[str]) -> str:
    """Returns "package version" for the imported package that a dotted path starts with, or "" if unknown."""
    for package in (parts[0], "-".join(parts[:2])):  # the second for megatron-core and its like
        if is_imported(package) and (version := version_of(package)):
            return f"{package} {version}"
    return ""


def describe_problem(problem: RuleProblem, parts: Sequence[str]) -> str:
    """Returns a problem's message. For a missing target it adds similar names and the library's version."""
    if not isinstance(problem, Missing):
        return str(problem)
    version = of_module(parts)
    return f"{problem}{problem.hint()}" + (f" (Found {version}.)" if version else "")


def _stated_version(name: str) -> str | None:
    with suppress(Exception):
        version = sys.modules[name].__version__
        return str(version) if isinstance(version, str) else None
    return None


def version_of(package: str) -> str | None:
    if package == "python":
        return ".".join(map(str, sys.version_info[:3]))
    name = _module_name(package)
    if name and (stated := _stated_version(name)):
        return stated

    from importlib import metadata

    # Metadata beside the imported files describes them; any other may be that of a shadowed copy.
    beside = []
    if name and (file := getattr(sys.modules[name], "__file__", None)):
        depth = name.count(".") + 1 + hasattr(sys.modules[name], "__path__")
        beside = [os.path.normpath(os.path.join(file, *[os.pardir] * depth))]
    found = next(iter(metadata.distributions(name=package, path=[*beside, *sys.path])), None)
    return found.version if found else None


def unmet(requires: Mapping[str, str]) -> str:
    """Describes the first required package that is installed in a wrong version, or returns "" if there is none."""
    for package, wanted in requires.items():
        try:
            check({package: wanted})
        except Skipped as reason:
            if version_of(package) is not None:
                return str(reason)
        except RuleProblem:  # it is reported when the target loads
            pass
    return ""


def check(requires: Mapping[str, str], is_loading: Callable[[str], bool] = lambda _: False) -> None:
    """Raises ``Skipped`` for an unmet requirement, or ``Wait`` if a half-imported package has no version yet."""
    for package, wanted in requires.items():
        from packaging.specifiers import SpecifierSet
        from packaging.version import InvalidVersion, Version

        name = _module_name(package)
        if name and is_loading(name) and not _stated_version(name):
            raise Wait(name)
        found = version_of(package)
        if found is None and name is None:
            raise Skipped(f"needs {package}{wanted}, which is not installed")
        try:
            if wanted and not SpecifierSet(wanted).contains(Version(found or ""), prereleases=True):
                raise Skipped(f"needs {package}{wanted}, and found {found}")
        except InvalidVersion:
            stated = f"gives its version as {found!r}" if found else "has no __version__ and no metadata"
            raise RuleProblem(f"It needs {package}{wanted}, but {package} {stated}.") from None
