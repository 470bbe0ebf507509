"""Turns attention that a layer computes in its own ``forward`` into a call like those of the attention interface.

Older releases have many such layers. While one runs, ``query @ key.T`` is deferred. If the layer then scales, masks,
softmaxes and multiplies it by the values, all that becomes one call. If it does anything else, it gets the real scores,
and ``--cp`` does not split the layer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.deferred import shaped
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.transformers.versions.formula import MATMUL, Formula
from autopatch.patches.transformers.weights import Weights

# Takes an attention function and whether it is the model's eager one, and returns the function to call in its place.
Route = Callable[[Function, bool], Function]
_MATMULS = ("matmul", "__matmul__")
_SDPA = torch._C._nn.scaled_dot_product_attention  # torch's own, for the same reason as MATMUL
_ROUTES = "_autopatch_routes"
_watching: ContextVar[bool] = ContextVar("autopatch_watching", default=False)


def by_formula(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, formula: Formula, cuts_mask: bool
) -> tuple[Tensor, Tensor]:
    """Computes attention by the layer's own operations. Returns [batch, seq, heads, head_dim] and the weights.

    ``cuts_mask`` says that the layer drops the mask's columns beyond its keys.
    """
    weights = formula.weights(query, key, mask[..., : key.size(2)] if cuts_mask else mask)
    # Under --cp, the all-to-all has sent the query, key and value in one dtype.
    return MATMUL(weights, value.to(formula.value_dtype)).transpose(1, 2), weights


def by_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, cuts_mask: bool, **given: Any
) -> tuple[Tensor, None]:
    """Computes attention by the layer's own call of SDPA. Returns [batch, seq, heads, head_dim] and no weights."""
    mask = mask[..., : key.size(2)] if cuts_mask else mask
    keywords = {"scale": given["scaling"], "enable_gqa": given["enable_gqa"]}
    output = _SDPA(query, key, value, mask, given["dropout"], given["is_causal"], **keywords)
    return output.transpose(1, 2), None


def watch(cls: type[nn.Module], rule: str, route: Route) -> None:
    """Wraps the class's ``forward``, so that the attention which it computes goes through ``route``.

    All rules share one wrapper, in which the first rule's route is innermost.
    """
    if "attention_mask" not in inspect.signature(cls.forward).parameters:  # an MoE router has a softmax too
        return
    if not hasattr(cls.forward, _ROUTES):
        layers.wrap_method(cls, "forward", rule, partial(_wrap, rule))
    getattr(cls.forward, _ROUTES).setdefault(rule, route)


def _wrap(rule: str, original: Function) -> Function:
    routes: dict[str, Route] = {}
    names = list(inspect.signature(original).parameters)[1:]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _watching.get():
            return original(self, *args, **kwargs)
        if dict(zip(names, args, strict=False), **kwargs).get("output_attentions"):
            outcomes.count_layer(rule, type(self).__name__, "its weights were asked for")
            return original(self, *args, **kwargs)
        token = _watching.set(True)
        try:
            with _AttentionFinder(self, routes) as finder:
                output = original(self, *args, **kwargs)
        finally:
            _watching.reset(token)
        return finder.finished(output)

    wrapper = layers.looking_like(original, forward, rule)
    setattr(wrapper, _ROUTES, routes)
    return wrapper


class _Scores(Weights):
    """The deferred ``query @ key.T``, after the operations of ``formula``."""

    query: Tensor
    key: Tensor
    mask: Tensor | None
    formula: Formula

    @classmethod
    def after(cls, formula: Formula, query: Tensor, key: Tensor, mask: Tensor | None) -> _Scores:
        form = shaped(*query.shape[:3], key.size(2), dtype=devices.matmul_dtype(query))
        inputs = (query, key) if mask is None else (query, key, mask)
        scores = cls.of(lambda: formula.weights(query, key, mask), form, *inputs)
        scores.query, scores.key, scores.mask, scores.formula = query, key, mask, formula
        return scores


class _AttentionFinder(TorchFunctionMode):
    """Intercepts the torch calls of one ``forward`` of a layer, to find its attention."""

    def __init__(self, layer: nn.Module, routes: dict[str, Route]) -> None:
        super().__init__()
        self._layer, self._routes = layer, routes
        self._cut_masks: dict[int, tuple[Tensor, Tensor, int]] = {}  # id(slice) -> (slice, whole mask, its stop)
        self._weights: dict[int, tuple[_Scores, Tensor | None]] = {}  # id(scores) -> (scores, weights)
        self._all_scores: list[_Scores] = []

    def finished(self, output: Any) -> Any:
        """Returns the layer's output, with the attention function's weights (or None) in place of deferred scores."""
        if any(scores.was_read for scores in self._all_scores):
            outcomes.count_layer(next(iter(self._routes)), type(self._layer).__name__, "it does more to its scores")
        if type(output) is not tuple:
            return output
        return tuple(self._weights[id(item)][1] if id(item) in self._weights else item for item in output)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, result = getattr(function, "__name__", ""), kwargs or {}, None
        first: Any = args[0] if args else None
        if isinstance(first, _Scores) and not first.was_read and first.is_current():
            is_matmul = name in _MATMULS and not kwargs
            result = self._times_values(first, args[1]) if is_matmul else self._step(first, function, args[1:], kwargs)
        elif name in _MATMULS and not kwargs and _are_heads(*args) and first.size(3) == args[1].size(2):
            result = self._kept(_Scores.after(Formula(), first, args[1].mT, None))
        elif name == "scaled_dot_product_attention":
            result = self._sdpa(*args, **kwargs)
        elif name == "__getitem__" and (end := _slice_stop(*args)) is not None:
            result = function(*args)
            self._cut_masks[id(result)] = result, first, end
        return function(*args, **kwargs) if result is None else result

    def _kept(self, scores: _Scores) -> _Scores:
        self._all_scores.append(scores)
        return scores

    def _step(self, scores: _Scores, function: Function, args: Any, kwargs: dict[str, Any]) -> _Scores | None:
        """Defers one more operation on the scores, or returns None if it is not part of standard attention."""
        step = scores.formula.then(function, args, kwargs)
        if step is None:
            return None
        result = _Scores.after(step.formula, scores.query, scores.key, scores.mask if step.mask is None else step.mask)
        if not step.is_in_place:
            return self._kept(result)
        scores.__dict__.update(vars(result), _family=scores._family)
        return scores

    def _times_values(self, scores: _Scores, value: Any) -> Tensor | None:
        """Computes ``scores @ value`` as one call of attention, or returns None if it is not standard attention."""
        if not scores.formula.has_softmax or not _are_heads(scores.query, value):
            return None
        if value.shape[:3] != scores.key.shape[:3]:
            return None
        formula = scores.formula._replace(value_dtype=value.dtype)
        output, weights = self._attend(by_formula, scores.query, scores.key, value, scores.mask, formula=formula)
        self._weights[id(scores)] = scores, weights
        return output

    def _sdpa(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        **unknown: Any,
    ) -> Tensor | None:
        if unknown or not (_are_heads(query, key) and _are_heads(query, value)):
            return None
        keywords = {"dropout": dropout_p, "is_causal": is_causal, "scaling": scale, "enable_gqa": enable_gqa}
        return self._attend(by_sdpa, query, key, value, attn_mask, **keywords)[0]

    def _attend(
        self, function: Function, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any
    ) -> tuple[Tensor, Any]:
        # Under --cp, a layer cuts the whole mask to the length of its shard, where it means the sequence's.
        _, whole, end = self._cut_masks.get(id(mask), (None, None, None))
        cuts_mask = end == key.size(2)
        for route in self._routes.values():
            function = route(function, False)
        mask = whole if cuts_mask else mask
        output, weights = function(self._layer, query, key, value, mask, cuts_mask=cuts_mask, **keywords)
        return output.transpose(1, 2).contiguous(), weights


def _are_heads(query: Any, other: Any) -> bool:
    """Says whether both are 4-D [batch, heads, ...], and ``other`` has as many heads as ``query``, or one."""
    if recognition.why_not_plain(query, other) or not query.dim() == other.dim() == 4:
        return False
    return len(query) == len(other) and other.size(1) in (1, query.size(1))


def _slice_stop(mask: Tensor, index: Any) -> int | None:
    """Returns n if the index is ``mask[:, :, :, :n]``, or else None."""
    if type(index) is not tuple or len(index) != 4 or any(type(part) is not slice for part in index):
        return None
    end = index[3].stop
    return end if type(end) is int and index == (*[slice(None)] * 3, slice(end)) and mask.dim() == 4 else None
