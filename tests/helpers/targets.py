"""The devices that tests run on, and the environment that sends a subprocess to each."""

import os
from dataclasses import dataclass

from fake_cann import build
from support import HELPERS, ROOT


@dataclass(frozen=True)
class Target:
    name: str  # the type of torch's device
    is_fake: bool = False

    def __str__(self):
        return "fake npu" if self.is_fake else self.name

    @property
    def env(self):
        path = [str(HELPERS), str(ROOT / "tools")]
        if self.name != "cpu" and not self.is_fake and os.environ.get("PYTHONPATH"):
            path.append(os.environ["PYTHONPATH"])  # CANN's own packages are found through it
        variables = {"AUTOPATCH_DEVICE": self.name, "PYTHONPATH": os.pathsep.join(path)}
        return {**variables, **build.variables({**os.environ, **variables})} if self.is_fake else variables


CPU, FAKE_NPU = Target("cpu"), Target("npu", is_fake=True)


def chosen(config):
    device = config.getoption("--device")
    return [Target(device)] if device else [CPU, FAKE_NPU]
