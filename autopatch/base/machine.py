"""Collects the versions that a bug report needs, without importing any ML library."""

from __future__ import annotations

import glob
import os
import platform
import re
from contextlib import suppress

from autopatch.base import versions

_PACKAGES = (
    "torch", "torch_npu", "transformers", "accelerate", "datasets", "megatron-core", "torchvision", "mindspore",
)  # fmt: skip


def installed() -> dict[str, str]:
    found = {name: versions.version_of(name) for name in ("autopatch", "python", *_PACKAGES)}
    found.update(CANN=_cann_version(), system=f"{platform.system()} {platform.machine()}")
    return {name: version for name, version in found.items() if version}


def describe(found: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _cann_version() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        return None
    for path in sorted(glob.glob(os.path.join(glob.escape(home), "*-linux", "ascend_*_install.info"))):
        with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
            if stated := re.search(r"(?mi)^version=(\S+)", file.read()):
                return stated[1]
    return f"at {os.path.realpath(home)}"
