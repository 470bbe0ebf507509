"""Builds the virtual environments that ``environments.toml`` describes."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    name: str
    packages: list[str]
    base: Environment | None = None

    def all_packages(self) -> list[str]:
        return [*(self.base.all_packages() if self.base else []), *self.packages]

    def build(self, parent: Path) -> Path:
        """Returns the environment's folder. It installs only if the list of packages has changed."""
        base = self.base.build(parent) if self.base else None
        folder, wanted = parent / self.name, "\n".join(self.all_packages())
        stamp = folder / "installed"
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not stamp.exists() or stamp.read_text() != wanted:
                print(f"Installing into {folder}: {' '.join(self.packages)}", flush=True)
                self._install(folder, base)
                stamp.write_text(wanted)
        return folder

    def _install(self, folder: Path, base: Path | None) -> None:
        python = folder / "bin/python"
        if not (folder / "bin/pip").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if base:  # torch is large, so its one copy is shared
            (_site_packages(folder) / "base.pth").write_text(f"{_site_packages(base)}\n")
            torchrun = folder / "bin/torchrun"
            torchrun.write_text(f'#!/bin/sh\nexec "{python}" -m torch.distributed.run "$@"\n')
            torchrun.chmod(0o755)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
        subprocess.run([*install, *self.packages], check=True, env={**os.environ, "DS_BUILD_OPS": "0"})


def _site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))
