"""Caches whether each layer can run on a shard, until the modules or the code that its dry run saw have changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from autopatch.base.types import Function
from autopatch.parallel.dependence import premises
from autopatch.patches.transformers.context_parallel import indexer, proof
from autopatch.patches.transformers.context_parallel.attention import SplitPlan
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, is_for_attention, tensors_in

_MAX_CACHED_PROOFS = 8  # a script may switch between training and evaluation, or turn adapters on and off


@dataclass
class _Proof:
    """The verdicts on a model's layers, with snapshots of the modules and the code for which they hold."""

    module_snapshot: list[Any]
    code: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    code_snapshot: list[Any] = field(default_factory=list)
    verdicts: dict[tuple[int, object], SplitPlan | str] = field(default_factory=dict)
    has_foreign_code: bool = False


_proofs: WeakKeyDictionary[nn.Module, list[_Proof]] = WeakKeyDictionary()


class LayerVerdicts:
    """Gives the verdicts for one call of a model, and for its recomputation.

    One ``Prover`` checks all of the layers, as they may share a dict.
    """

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

    @property
    def has_foreign_code(self) -> bool:
        """Whether a dry run has met code from outside torch and the known libraries, such as the script's own."""
        return self._proof.has_foreign_code

    def verdict_for(self, layer: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens) -> SplitPlan | str:
        """Returns the plan for splitting the layer, or why it must not be split. A cache miss starts a dry run."""
        # Shapes decide which arguments are sharded, so that may change with the batch.
        given = frozenset(
            (name, value if isinstance(value, bool) else None, *_sequence_dims(name, value, tokens))
            for name, value in arguments.values.items()
            if value is not None and not (self._ignores_masks and is_for_attention(name))
        )
        kept, key = self._proof, (id(layer), (given, tokens.batch == 1))
        if key not in kept.verdicts:
            indexer.adapt(layer)
            self._prover = self._prover or proof.Prover(self._layers, arguments, self._cp_size)
            kept.verdicts[key] = self._prover.check(layer, forward, arguments, tokens)
            kept.code.update(self._prover.code)
            kept.code_snapshot = self._take_code_snapshot()
            kept.has_foreign_code |= self._prover.has_foreign_code
        return kept.verdicts[key]

    def end_of_pass(self) -> None:
        self._prover = None


def _sequence_dims(name: str, value: Any, tokens: Tokens) -> list[int | None]:
    return [] if is_for_attention(name) else [tokens.dim_of(part) for part in tensors_in(value)]


def _gathers_its_weights(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return isinstance(module, FSDPModule | FullyShardedDataParallel) or "ds_id" in vars(module)
