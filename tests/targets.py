"""The devices that tests run on, and the environment that sends a subprocess to each."""

import fcntl
import os
import re
import sys
from dataclasses import dataclass

import pytest

from support import ROOT, execute

STAND_IN = ROOT / "tests/stand_in"
needs_stand_in = pytest.mark.needs("torch==2.13.*")  # it is built from that release's headers


@dataclass(frozen=True)
class Target:
    name: str  # the type of torch's device
    is_stand_in: bool = False

    def __str__(self):
        return "stand-in npu" if self.is_stand_in else self.name

    @property
    def env(self):
        path, variables = [str(ROOT / "tests")], {"AUTOPATCH_DEVICE": self.name}
        if self.is_stand_in:
            path.append(str(STAND_IN))
            variables["STAND_IN_VENDOR"] = str(vendor_wheel())
        elif self.name != "cpu" and os.environ.get("PYTHONPATH"):
            path.append(os.environ["PYTHONPATH"])  # CANN's own packages are found through it
        return {**variables, "PYTHONPATH": os.pathsep.join(path)}


CPU, STAND_IN_NPU = Target("cpu"), Target("npu", is_stand_in=True)


def vendor_wheel():
    """The folder that holds the real torch-npu. It is kept out of the environment, where it would break torch."""
    pin = re.search(r"(?m)^torch-npu==.*", (ROOT / "tools/tested-versions.txt").read_text())[0]
    folder = ROOT / "build/vendor" / f"{pin.replace('==', '-')}-{sys.implementation.cache_tag}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers start together
        if not folder.exists():
            partial = folder.parent / "partial"
            options = ["--no-deps", "--no-compile", "--only-binary=:all:", "--upgrade", "--target", partial]
            execute([sys.executable, "-m", "pip", "install", *options, pin], ROOT, timeout=600).ok()
            partial.rename(folder)
    return folder
