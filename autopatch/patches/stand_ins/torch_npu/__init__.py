"""Stands in for torch_npu where that is not installed. It serves only ``contrib.transfer_to_npu``."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    # A test such as hasattr(torch_npu, "npu_rms_norm") must say no, so that the script takes its other path.
    raise AttributeError(
        f'autopatch: rule "device-mindspeed.torch-npu": torch_npu is not installed, and its stand-in has no {name!r}. '
        "Use torch.cuda or torch's own operator there, which run on every device."
    )
