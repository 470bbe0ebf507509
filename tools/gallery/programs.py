"""Reads ``programs.toml`` and ``environments.toml``. The first of those files explains the keys."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from gallery.environments import Environment

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Checkout:
    name: str
    commit: str
    paths: list[str]


@dataclass(frozen=True)
class Reference:
    says: str
    options: list[list[str]] = field(default_factory=list)
    edits: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Program:
    name: str
    project: str
    uses: str
    environment: Environment
    command: str
    steps: int
    ranks: int = 1
    tolerance: float = 1e-4
    folder: str = "."
    checkout: Checkout | None = None
    data: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    reference: Reference | None = None

    def with_cpu_options(self) -> Program:
        """The program with the reference's changes to its command and its configuration files."""
        command, files = self.command, self.files
        for old, new in self.reference.options:
            if not any(old in text for text in (command, *files.values())):
                raise ValueError(f"{self.name}: the reference replaces {old!r}, which is not among its options.")
            command, files = command.replace(old, new), {name: text.replace(old, new) for name, text in files.items()}
        return replace(self, command=command, files=files)


def load() -> dict[str, Program]:
    environments: dict[str, Environment] = {}
    for name, keys in _read("environments.toml").items():
        environments[name] = Environment(name, keys["packages"], environments[keys["base"]] if "base" in keys else None)
    programs = {}
    for name, keys in _read("programs.toml").items():
        keys["environment"] = environments[keys["environment"]]
        tables = {
            key: kind(**keys[key]) for key, kind in (("checkout", Checkout), ("reference", Reference)) if key in keys
        }
        programs[name] = Program(name, **{**keys, **tables})
    return programs


def _read(name: str) -> dict[str, dict]:
    return tomllib.loads((HERE / name).read_text())
