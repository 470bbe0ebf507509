"""Diagnoses a torch_npu that does not match torch, or does not load."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from autopatch.base.types import Requested
from autopatch.doctor.findings import Finding, Level

_CANN_LIBRARIES = re.compile(r"lib(hccl|ascend|acl|ge_|graph|opapi|runtime)|ASCEND_|\bCANN\b|set_env\.sh")


def findings(installed: Mapping[str, str], failure: str | None, requested: Requested) -> Iterator[Finding]:
    """Yields the problems with torch_npu. ``failure`` is the error that its import raised, if any."""
    level: Level = "fault" if requested in ("auto", "npu") else "note"
    on_the_cpu = "To train without the NPU, give --device cpu."
    torch, plugin = (_release(installed.get(name)) for name in ("torch", "torch_npu"))
    if torch and plugin and torch[:2] != plugin[:2]:
        problem = f"torch_npu {installed['torch_npu']} is built for torch {'.'.join(plugin)}, not {installed['torch']}."
        install = f"'torch-npu=={'.'.join(torch[:2])}.*', or 'torch=={'.'.join(plugin[:2])}.*'"
        yield Finding(level, "torch_npu", problem, f"pip install {install}. {on_the_cpu}")
    if failure is None:
        return
    cause = failure.strip().partition("\n")[0].rstrip(". ")
    if _CANN_LIBRARIES.search(failure):
        advice = "Install the CANN toolkit, and source its set_env.sh in this shell."
        yield Finding(level, "torch_npu", f"It does not find CANN: {cause}.", f"{advice} {on_the_cpu}")
    else:
        advice = "Install the torch_npu that is made for your torch and your CANN."
        yield Finding(level, "torch_npu", f"It does not load: {cause}.", f"{advice} {on_the_cpu}")


def _release(version: str | None) -> list[str]:
    return re.findall(r"\d+", version or "")[:3]
