"""Keeps the probe's verdicts on a model's layers for as long as nothing that they rest on has changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from autopatch.base.types import Function
from autopatch.parallel.dependence import premises
from autopatch.patches.transformers.context_parallel import indexer, proof
from autopatch.patches.transformers.context_parallel.attention import Findings
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, is_for_attention, tensors_in

_MOST_KEPT = 8  # a script may go to and fro, between training and evaluation or with adapters on and off


@dataclass
class _Proof:
    of_modules: list[Any]
    code: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    of_code: list[Any] = field(default_factory=list)
    verdicts: dict[tuple[int, object], Findings | str] = field(default_factory=dict)
    has_foreign_code: bool = False


_proofs: WeakKeyDictionary[nn.Module, list[_Proof]] = WeakKeyDictionary()


class LayerVerdicts:
    """For one call of a model, and its recomputation. Its layers are proven together, as they may share a dict."""

    def __init__(self, layers: list[nn.Module], ranks: int, setting: object) -> None:
        self._layers, self._ranks = layers, ranks
        self._prover: proof.Prover | None = None
        modules = [part for layer in layers for part in layer.modules()]
        # Whether there is a mask differs between groups, and all of them must call a part whose weights are sharded.
        self._ignores_masks = any(map(_fetches_its_weights, set(modules) - set(layers)))
        now, kept = [setting, *premises.of_modules(modules, proof.LIBRARIES)], _proofs.setdefault(layers[0], [])
        for self._proof in kept:
            if self._proof.of_modules == now and self._proof.of_code == self._of_code():
                break
        else:
            self._proof = _Proof(now)
            kept[:] = [self._proof, *kept[: _MOST_KEPT - 1]]

    def _of_code(self) -> list[Any]:
        return premises.of_code(self._proof.code, proof.LIBRARIES)

    @property
    def has_foreign_code(self) -> bool:
        return self._proof.has_foreign_code

    def on(self, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens) -> Findings | str:
        # Which arguments are cut goes by their shapes, and so may change with the batch.
        given = frozenset(
            (name, value if isinstance(value, bool) else None, *_dims(name, value, tokens))
            for name, value in call.values.items()
            if value is not None and not (self._ignores_masks and is_for_attention(name))
        )
        kept, way = self._proof, (id(layer), (given, tokens.batch == 1))
        if way not in kept.verdicts:
            indexer.adapt(layer)
            self._prover = self._prover or proof.Prover(self._layers, call, self._ranks)
            kept.verdicts[way] = self._prover.check(layer, forward, call, tokens)
            kept.code.update(self._prover.code)
            kept.of_code = self._of_code()
            kept.has_foreign_code |= self._prover.has_foreign_code
        return kept.verdicts[way]

    def end_of_pass(self) -> None:
        self._prover = None


def _dims(name: str, value: Any, tokens: Tokens) -> list[int | None]:
    return [] if is_for_attention(name) else [tokens.dim_of(part) for part in tensors_in(value)]


def _fetches_its_weights(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return isinstance(module, FSDPModule | FullyShardedDataParallel) or "ds_id" in vars(module)
