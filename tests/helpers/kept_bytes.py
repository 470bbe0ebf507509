"""Counts the bytes of the tensors that are alive, whoever holds them: autograd, a closure or a cache."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autopatch


class Bytes(TorchDispatchMode):
    """Follows each storage that an operator makes on one kind of device, until it is freed."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self._storages, self.peak = device, weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        given = {id(storage) for storage in self._among((args, kwargs))}
        output = function(*args, **(kwargs or {}))
        self._storages.update(storage for storage in self._among(output) if id(storage) not in given)
        self.peak = max(self.peak, self.now)
        return output

    def _among(self, values):
        plain = (leaf for leaf in tree_leaves(values) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
        return [tensor.untyped_storage() for tensor in plain if tensor.device.type == self.device]

    @property
    def now(self):
        return sum(storage.nbytes() for storage in self._storages)


def vectors_per_layer(build, run, vector_bytes, device="cpu"):
    """What one more layer keeps after forward, in units of ``vector_bytes``. ``run`` gives a loss for a model."""
    kept = []
    for model in map(build, (2, 3)):
        run(model).backward()  # the first call of each kind is examined
        with Bytes(device) as counter:
            loss = run(model)
        kept.append(counter.now)
        del loss
    return (kept[1] - kept[0]) / vector_bytes


def restart(recompute=None, *, check=False, disable=(), cp=1, **settings):
    """Starts autopatch anew with these settings, and with tiles that are small enough for a tiny model."""
    from autopatch.patches.memory import mlps

    settings.update({"recompute": recompute} if recompute else {})
    autopatch.deactivate()
    gc.freeze()  # or the search for aliases takes longer than the tests
    autopatch.activate(settings=settings, check=check, disable=list(disable), cp=cp, log="quiet")
    mlps.FEWEST_TOKENS = 4


@contextmanager
def outcomes_of(layer):
    """Fills a dict with the report's new counts for classes whose name ends so, by reason. "" stands for no reason."""

    def so_far():
        counts = Counter()
        for entry in autopatch.status()["layers"]:
            if entry["rule"].startswith("memory.") and entry["layer"].endswith(layer):
                counts.update({"": entry["fused"], **entry["stock"]})
        return counts

    before, found = so_far(), {}
    yield found
    found.update(so_far() - before)
