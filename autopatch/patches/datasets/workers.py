"""Makes the worker pool of ``Dataset.map`` safe to fork. Forked workers keep the script's state and its patches."""

from __future__ import annotations

import multiprocessing
import sys
from types import ModuleType
from typing import Any

import multiprocess
import multiprocess.pool

from autopatch.base.types import Function
from autopatch.patches import context


class _Pool(multiprocess.pool.Pool):  # type: ignore[misc]
    """A pool that forks through MindSpore's ``Process`` when MindSpore is loaded.

    MindSpore's own ``Pool`` would send jobs with pickle, which takes no lambda. This one keeps dill.
    """

    @staticmethod
    def Process(context: Any, *args: Any, **kwargs: Any) -> Any:
        if "mindspore" in sys.modules and context.get_start_method() == multiprocessing.get_start_method() == "fork":
            from mindspore.multiprocessing import Process  # stops MindSpore's threads, and starts them again

            return Process(*args, **kwargs)
        return context.Process(*args, **kwargs)


def _prepare_worker(initializer: Function | None, *arguments: Any) -> None:
    # A forked child has none of OpenMP's threads, and would wait for them for ever.
    if "torch" in sys.modules and not context.adapter():
        sys.modules["torch"].set_num_threads(1)
    if initializer is not None:
        initializer(*arguments)


def safe_pool(
    processes: int | None = None, initializer: Function | None = None, initargs: Any = (), *args: Any, **kwargs: Any
) -> Any:
    return _Pool(processes, _prepare_worker, (initializer, *initargs), *args, **kwargs)


class _WithSafePool(ModuleType):
    Pool = staticmethod(safe_pool)

    def __getattr__(self, name: str) -> Any:
        return getattr(multiprocess, name)


def with_safe_pool(module: ModuleType) -> ModuleType:
    """Returns a stand-in for ``multiprocess`` with the safe ``Pool``. Only datasets gets it, and no other importer."""
    return _WithSafePool(module.__name__)
