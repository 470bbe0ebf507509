"""Caches whether each module can run on a shard, until the modules or the code that its dry run saw have changed."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from autopatch.base.types import Function
from autopatch.parallel.dependence import premises, reach
from autopatch.patches.transformers.context_parallel import copies, indexer, proof
from autopatch.patches.transformers.context_parallel.proof import Proven
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, is_for_attention

_MAX_CACHED_PROOFS = 8  # a script may switch between training and evaluation, or turn adapters on and off
_MAX_SETTINGS = 64  # for one module; beyond it, its caller is taken to pass a counter


@dataclass
class _Proof:
    """The verdicts on a model's modules, with snapshots of the modules and the code for which they hold."""

    module_snapshot: list[Any]
    code: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    code_snapshot: list[Any] = field(default_factory=list)
    verdicts: WeakKeyDictionary[nn.Module, dict[object, dict[object, Proven | str]]] = field(
        default_factory=WeakKeyDictionary
    )
    is_foreign: WeakKeyDictionary[nn.Module, bool] = field(default_factory=WeakKeyDictionary)


_proofs: WeakKeyDictionary[nn.Module, list[_Proof]] = WeakKeyDictionary()


class LayerVerdicts:
    """Gives the verdicts on the layers and their parts for one call of a model, and for its recomputation."""

    def __init__(self, layers: list[nn.Module], cp_size: int, setting: object) -> None:
        self._layers, self._cp_size = layers, cp_size
        self._prover: proof.Prover | None = None
        modules = [part for layer in layers for part in layer.modules()]
        # The dry run of a separately sharded submodule all-gathers its weights, so every rank of the job must make it.
        # Whether there is a mask differs between groups, so a mask must then not cause a new dry run.
        self._ignores_masks = any(map(_gathers_its_weights, set(modules) - set(layers)))
        now, kept = [setting, *premises.of_modules(modules, proof.LIBRARIES)], _proofs.setdefault(layers[0], [])
        for self._proof in kept:
            if self._proof.module_snapshot == now and self._proof.code_snapshot == self._take_code_snapshot():
                break
        else:
            self._proof = _Proof(now)
            kept[:] = [self._proof, *kept[: _MAX_CACHED_PROOFS - 1]]

    def _take_code_snapshot(self) -> list[Any]:
        return premises.of_code(self._proof.code, proof.LIBRARIES)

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
            if value is not None and not (self._ignores_masks and is_for_attention(name))
        )
        key = given, type(tokens), tokens.batch == 1
        known = self._proof.verdicts.setdefault(module, {}).setdefault(key, {})
        if (setting := _setting(module, arguments) if by_foreign else None) not in known:
            if len(known) >= _MAX_SETTINGS:
                return "its arguments or attributes keep changing"
            indexer.adapt(module)
            self._prover = self._prover or proof.Prover(self._layers, arguments, self._cp_size)
            parts = filter(self.is_foreign, module.modules())
            foreign = [code for part in parts for code in reach.foreign_code(part, proof.LIBRARIES)]
            known[setting] = self._prover.check(module, forward, arguments, tokens, foreign)
            self._proof.code.update(self._prover.code)
            self._proof.code_snapshot = self._take_code_snapshot()
        return known[setting]

    def end_of_pass(self) -> None:
        self._prover = None


def _sequence_dims(name: str, value: Any, tokens: Tokens) -> list[int | None]:
    return [] if is_for_attention(name) else [dim for _, dim in copies.sequence_dims(name, value, tokens)]


def _setting(module: nn.Module, arguments: Arguments) -> object:
    """Returns the module's attributes, and the numbers and functions among the arguments that it names."""
    named = _parameters(type(module).forward)
    values = [value for name, value in arguments.values.items() if name in named]
    return premises.of_arguments(values), *premises.of_modules(module.modules(), proof.LIBRARIES)


@lru_cache(maxsize=1024)
def _parameters(forward: Function) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _gathers_its_weights(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return isinstance(module, FSDPModule | FullyShardedDataParallel) or "ds_id" in vars(module)
