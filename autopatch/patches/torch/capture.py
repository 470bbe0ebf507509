"""Records the steps that a script marks for Nsight, with the chosen device's own profiler.

On CUDA, ``cudaProfilerStart`` and ``cudaProfilerStop`` do nothing unless Nsight has started the script. Here they do
nothing unless a folder has been named for the trace.
"""

from __future__ import annotations

import atexit
import sys
from types import SimpleNamespace

import torch

from autopatch.patches import context

_state = SimpleNamespace(profiler=None, folder="")


def record_into(folder: str) -> str:
    """Names the folder to use if the setting ``profile_dir`` names none, and returns the one that holds."""
    _state.folder = folder
    return _folder()


def _folder() -> str:
    return str(context.setting("profile_dir") or _state.folder)


def start() -> None:
    if _state.profiler is not None or not _folder():
        return
    # torch_npu's profiler has the interface of torch's, and also records the NPU's kernels and collectives.
    library = sys.modules["torch_npu"].profiler if context.device() == "npu" else torch.profiler
    profiler = library.profile(on_trace_ready=library.tensorboard_trace_handler(_folder()), record_shapes=True)
    profiler.start()
    _state.profiler = profiler
    atexit.register(stop)  # a run may end before its last marked step


def stop() -> None:
    profiler, _state.profiler = _state.profiler, None
    if profiler is not None:
        atexit.unregister(stop)
        profiler.stop()
