"""Makes ``--profile`` record with the chosen device's profiler, as there is no Nsight to start the program."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import capture


def with_the_devices_profiler(original: Function) -> Function:
    @wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if getattr(args, "profile", False):
            if context.device() == "npu":
                # torch's own profiler sees none of the NPU's kernels. Megatron now marks the steps as for Nsight.
                args.use_pytorch_profiler = False
            if not args.use_pytorch_profiler:
                folder = capture.record_into(getattr(args, "profile_dir", None) or args.tensorboard_dir or "profile")
                context.note(f"--profile writes its trace to {folder}")
        return original(args, *rest, **kwargs)

    return validate_args
