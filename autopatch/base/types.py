"""Defines the types that several layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

Function = Callable[..., Any]
# The device that a script's "cuda" is mapped to. With "mindspore", MindSpore chooses the hardware.
Device = Literal["npu", "cuda", "cpu", "mindspore"]
Requested = Device | Literal["auto"]
# What has become of a rule: "missing" is for a target that is not there, and "failed" for any other fault.
Status = Literal["waiting", "applied", "skipped", "missing", "failed"]
