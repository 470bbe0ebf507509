"""Caches whether each module can run on a shard, until the modules or the code that its dry run saw have changed."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import filterfalse
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from autopatch.base.types import Function
from autopatch.parallel import rendezvous
from autopatch.parallel.dependence import premises, reach, tracker
from autopatch.patches import context
from autopatch.patches.transformers.context_parallel import RULE, copies, indexer, proof
from autopatch.patches.transformers.context_parallel.proof import Proven
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, is_for_attention

_MAX_CACHED_PROOFS = 8  # a script may switch between training and evaluation, or turn adapters on and off
_CHANGES_OF_STATE = 2  # a module may fill a cache in its first call
_MAX_SETTINGS = 64  # for one module; beyond it, its caller is taken to pass a counter


@dataclass
class _Proof:
    """The verdicts on a model's modules, with snapshots of the modules and the code for which they hold."""

    module_snapshot: list[Any]
    number: int  # the same on all ranks of the group, if they have begun their proofs together
    code: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    code_snapshot: list[Any] = field(default_factory=list)
    verdicts: WeakKeyDictionary[nn.Module, dict[object, dict[object, Proven | str]]] = field(
        default_factory=WeakKeyDictionary
    )
    is_foreign: WeakKeyDictionary[nn.Module, bool] = field(default_factory=WeakKeyDictionary)
    has_foreign_code: bool | None = None


_proofs: WeakKeyDictionary[nn.Module, list[_Proof]] = WeakKeyDictionary()
_changes: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # how many calls have changed a module's attributes


class LayerVerdicts:
    """Gives the verdicts on the layers and their parts for one call of a model, and for its recomputation.

    Foreign code may act differently on each rank, as when rank 0 alone logs. So where there is any, the ranks of the
    group make their dry runs together, and a doubt of one holds for all.
    """

    def __init__(self, layers: list[nn.Module], group: dist.ProcessGroup, setting: object) -> None:
        self._layers, self._group = layers, group
        self._prover: proof.Prover | None = None
        modules = [part for layer in layers for part in layer.modules()]
        # The dry run of a separately sharded submodule all-gathers its weights, so every rank of the job must make it.
        # Masks and lengths differ between groups, so they must then not decide which dry runs are made.
        self._is_in_step = any(map(_gathers_its_weights, set(modules) - set(layers)))
        now, kept = [setting, *_snapshot(modules)], _proofs.setdefault(layers[0], [])
        new = _Proof(now, rendezvous.count(group))
        for self._proof in kept:
            if self._proof.module_snapshot == now and self._proof.code_snapshot == self._take_code_snapshot():
                break
        else:
            self._proof = new
        if self._proof.has_foreign_code is None:
            self._proof.has_foreign_code = any(map(self.is_foreign, modules))
        if self._proof.has_foreign_code and len(set(self.of_all_ranks(self._proof.number))) > 1:
            self._proof = new
        if self._proof is new:
            kept[:] = [new, *kept[: _MAX_CACHED_PROOFS - 1]]

    def _take_code_snapshot(self) -> list[Any]:
        return premises.of_code(self._proof.code, proof.LIBRARIES)

    def of_all_ranks(self, value: Any) -> list[Any]:
        """Returns what each rank of the group gives here."""
        values = rendezvous.wait_for_group(self._group, rendezvous.Purpose.TRAINING, value, 0)
        if values is None:
            raise context.refusal(RULE, "the ranks that share a sequence do not all run the same modules and code.")
        return values

    def is_foreign(self, module: nn.Module) -> bool:
        """Says whether the module's own code may run any from outside torch and the trusted libraries."""
        if module not in self._proof.is_foreign:
            self._proof.is_foreign[module] = bool(reach.foreign_code(module, proof.LIBRARIES))
        return self._proof.is_foreign[module]

    def verdict_for(
        self, module: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens, by_foreign: bool = False
    ) -> Proven | str:
        """Returns how to split the module, or why it must not be split as one piece. A cache miss starts a dry run.

        ``by_foreign`` says that the caller is foreign code, which may steer it by any argument or attribute.
        """
        # Shapes decide which arguments are sharded, so that may change with the batch.
        given = frozenset(
            (name, value if isinstance(value, bool | str) else None, *_sequence_dims(name, value, tokens))
            for name, value in arguments.values.items()
            if value is not None and not (self._is_in_step and is_for_attention(name))
        )
        key = given, type(tokens), tokens.batch == 1
        known = self._proof.verdicts.setdefault(module, {}).setdefault(key, {})
        if (setting := _setting(module, arguments) if by_foreign else None) not in known:
            if doubt := next((verdict for verdict in known.values() if isinstance(verdict, str)), ""):
                return doubt
            if len(known) >= (1 if self._is_in_step else _MAX_SETTINGS):
                return "its arguments or attributes keep changing"
            known[setting] = self._prove(module, forward, arguments, tokens)
        return known[setting]

    def _prove(self, module: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens) -> Proven | str:
        indexer.adapt(module)
        prover = self._prover = self._prover or proof.Prover(self._layers, arguments, self._group.size())
        parts = filter(self.is_foreign, module.modules())
        foreign = [code for part in parts for code in reach.foreign_code(part, proof.LIBRARIES)]
        verdict = prover.check(module, forward, arguments, tokens, foreign, self._is_in_step)
        if any(map(_has_state, module.modules())):
            verdict = tracker.STATE
        self._proof.code.update(prover.code)
        self._proof.code_snapshot = self._take_code_snapshot()
        doubts = self.of_all_ranks(verdict if isinstance(verdict, str) else "") if foreign else ()
        return next(filter(None, doubts), verdict)

    def end_of_pass(self) -> None:
        self._prover = None


@contextmanager
def watching_for_state(module: nn.Module) -> Iterator[None]:
    """Notes whether a call changes the module's own attributes.

    One that keeps doing so, as with a counter, is never split. Its attributes then no longer void the model's proofs,
    which would be made again at every step.
    """
    before = _snapshot([module])
    yield
    if _snapshot([module]) != before:
        _changes[module] = _changes.get(module, 0) + 1


def _has_state(module: nn.Module) -> bool:
    return _changes.get(module, 0) >= _CHANGES_OF_STATE


def _snapshot(modules: Iterable[nn.Module]) -> list[Any]:
    return premises.of_modules(filterfalse(_has_state, modules) if _changes else modules, proof.LIBRARIES)


def _sequence_dims(name: str, value: Any, tokens: Tokens) -> list[int | None]:
    return [] if is_for_attention(name) else [dim for _, dim in copies.sequence_dims(name, value, tokens)]


def _setting(module: nn.Module, arguments: Arguments) -> object:
    """Returns the module's attributes, and the numbers and functions among the arguments that it names."""
    named = _parameters(type(module).forward)
    values = [value for name, value in arguments.values.items() if name in named]
    return premises.of_arguments(values), *_snapshot(module.modules())


@lru_cache(maxsize=1024)
def _parameters(forward: Function) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _gathers_its_weights(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return isinstance(module, FSDPModule | FullyShardedDataParallel) or "ds_id" in vars(module)
