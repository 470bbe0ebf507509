"""The types that several layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

Function = Callable[..., Any]
# What "cuda" means in a run. MindSpore chooses the hardware itself.
Device = Literal["npu", "cuda", "cpu", "mindspore"]
Requested = Device | Literal["auto"]
# What has become of a rule: "missing" is for a target that is not there, and "failed" for any other fault.
Status = Literal["waiting", "applied", "skipped", "missing", "failed"]
