"""What the fork server imports before it forks the ranks, as importing would take most of a run's time."""

import argparse
import ctypes
import importlib
import inspect
import multiprocessing
import os
import signal
from contextlib import suppress
from functools import cache, partial
from multiprocessing.managers import SyncManager

_MODULES = (
    "torch._dynamo", "megatron.training", "pretrain_gpt", "pretrain_bert", "pretrain_t5", "torch.utils.tensorboard",
    "transformers.models.auto.tokenization_auto", "transformers.models.gpt2.tokenization_gpt2",
    "transformers.models.bert.tokenization_bert", "megatron.core.dist_checkpointing.strategies.torch",
    "megatron.core.tokenizers.text.models",
)  # fmt: skip
_PR_SET_PDEATHSIG = 1


@cache
def _forked_queue():
    manager = SyncManager(ctx=multiprocessing.get_context("fork"))
    manager.start(ctypes.CDLL(None).prctl, (_PR_SET_PDEATHSIG, int(signal.SIGKILL)))  # it ends with its rank
    return manager.Queue()


# Gloo's threads spin on a lock while its holder is pre-empted, which happens often with more ranks than cores.
with suppress(OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

for name in _MODULES:
    with suppress(Exception):  # a run that needs it raises again
        importlib.import_module(name)

# To save a checkpoint each rank spawns a process that holds a queue, and that process would import everything again.
saving = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
saving._get_write_results_queue = _forked_queue

# Each rank builds its parser three times, and each time Megatron reads the help texts out of its own source.
with suppress(ImportError):  # older releases do not
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments

    ArgumentGroupFactory._get_field_docstrings = staticmethod(
        cache(partial(ArgumentGroupFactory._get_field_docstrings, ArgumentGroupFactory.__new__(ArgumentGroupFactory)))
    )
    add_megatron_arguments(argparse.ArgumentParser())
inspect.getmodule(compile("", "none", "exec"))  # fills inspect's table of files, for Megatron's check of each loss
