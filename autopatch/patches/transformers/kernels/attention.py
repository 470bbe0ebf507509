"""Sends the ``sdpa`` and ``eager`` functions of transformers' attention interface to the attention kernel."""

from __future__ import annotations

import inspect
from dataclasses import replace
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.attention import AttentionOptions, attend, attend_packed, blocks, sdpa
from autopatch.kernels.deferred import shaped
from autopatch.kernels.gradients import with_second_derivatives
from autopatch.kernels.stock import Stock
from autopatch.patches.fusing import layers, recognition, tracing
from autopatch.patches.stock_torch import Replaced
from autopatch.patches.transformers import versions
from autopatch.patches.transformers.kernels import eager
from autopatch.patches.transformers.kernels.masks import Mask
from autopatch.patches.transformers.versions import inline, interface
from autopatch.patches.transformers.weights import Weights

RULE = "kernels-transformers.attention"
_BIAS = "its mask is a bias, which SDPA takes as it is"
_NOT_ADDITIVE, _TENSOR_SCALE = "its mask is not additive", "its scale is a tensor"
_HOOKS_THAT_IGNORE_WEIGHTS = ("transformers.", "accelerate.", "autopatch.")
_REPLACED_IN_SDPA = Replaced("scaled_dot_product_attention")
_REPLACED_IN_EAGER = Replaced("matmul", "__matmul__", "softmax", "dropout", "scaled_dot_product_attention")
_SDPA_PARAMETERS = {
    "module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "position_bias", "cache",
    "kwargs",
}  # fmt: skip


def through_interface(original: Function) -> Function:
    """Wraps ``AttentionInterface.get_interface``, so that the functions that it returns try the kernel first."""

    @wraps(original)
    def get_interface(self: Any, attn_implementation: Any, default: Any, *args: Any, **kwargs: Any) -> Any:
        function = original(self, attn_implementation, default, *args, **kwargs)
        return _route(function, function is default)

    return get_interface


def in_registry(getitem: Function) -> Function:
    return interface.in_registry(getitem, RULE, _route)


def in_every_model(post_init: Function) -> Function:
    return interface.in_every_model(post_init, RULE, _route)


def _route(function: Function, is_eager: bool) -> Function:
    if torch.compiler.is_compiling():
        outcomes.count_layer(RULE, "attention", layers.COMPILED)
        return function
    return _fused(function, is_eager) if inspect.isfunction(function) else function


@lru_cache(maxsize=256)
def _fused(function: Function, is_eager: bool) -> Function:
    """Wraps an attention function with the adapter to the kernel that suits it."""
    if function in (inline.by_formula, inline.by_sdpa):
        return layers.guarded(function, _inline, RULE)
    if is_eager:
        return layers.guarded(function, partial(_eager, function, eager.Recogniser(function)), RULE)
    if _is_sdpa(function):
        return layers.guarded(
            function, partial(_sdpa, versions.sdpa_cuts_mask(), versions.sdpa_obeys_causal_flag()), RULE
        )
    return layers.guarded(function, lambda *_args, **_kwargs: Stock(f"it runs {function.__name__}"), RULE)


def is_stock(function: Any, name: str) -> bool:
    """Says whether this is transformers' own function of that name. functools.wraps copies neither of these two."""
    is_named = inspect.isfunction(function) and function.__code__.co_name == name
    return is_named and function.__globals__["__name__"].startswith("transformers.")


@lru_cache(maxsize=16)
def _is_sdpa(function: Function) -> bool:
    is_named = is_stock(function, "sdpa_attention_forward")
    return is_named and inspect.signature(function).parameters.keys() <= _SDPA_PARAMETERS


class Reading(NamedTuple):
    """What a call of an attention function computes, apart from its mask."""

    options: AttentionOptions
    is_eager: bool  # whether a query that sees no key attends evenly to all


def read(function: Function, layer: nn.Module, /, *tensors: Any, **keywords: Any) -> Reading | Stock:
    """Reads a call of ``sdpa`` or ``eager`` attention for a caller that runs the kernel itself, and needs no weights.

    ``tensors`` are the query, key, value and mask, of which no value is read. It works whether or not this rule is on.
    """
    function = tracing.stock(function)
    if not inspect.isfunction(function):
        return Stock(f"it runs a {type(function).__name__}")
    is_eager = function is inline.by_formula or function.__name__.endswith("eager_attention_forward")
    if not (is_eager or function is inline.by_sdpa or _is_sdpa(function)):
        return Stock(f"it runs {function.__name__}")
    if reason := _why_not(tensors, keywords, False, _REPLACED_IN_EAGER if is_eager else _REPLACED_IN_SDPA):
        return Stock(reason)
    query, key, _, mask = tensors
    options: AttentionOptions | Stock
    if function is inline.by_formula:
        options = AttentionOptions(keywords["formula"].scale, dropout=keywords["formula"].dropout)
        if mask is not None and not mask.is_floating_point():
            return Stock(_NOT_ADDITIVE)
    elif is_eager:
        found = _eager_options(_recogniser_with_softcap(function), layer, tensors, keywords)
        options = found if isinstance(found, Stock) else found[0]
    else:
        obeys_flag = function is inline.by_sdpa or versions.sdpa_obeys_causal_flag()
        options = _sdpa_options(obeys_flag, layer, query, key, mask, keywords)
    if isinstance(options, Stock):
        return options
    return Reading(options, is_eager) if isinstance(options.scale, int | float) else Stock(_TENSOR_SCALE)


# No fused operator has soft-capping, so it is recognised only for a caller that cannot run the original.
_recogniser_with_softcap = lru_cache(maxsize=256)(partial(eager.Recogniser, takes_softcap=True))


def _why_not(tensors: tuple[Any, ...], keywords: dict[str, Any], cuts_mask: bool, replaces: Replaced) -> str:
    """Returns the reason that the kernel cannot take this call, or "".

    ``tensors`` are the query, key and value, each [batch, heads, seq, head_dim], and the mask unless that is a keyword.
    ``cuts_mask`` allows a mask with more columns than there are keys.
    """
    if len(tensors) + ("attention_mask" in keywords) != 4 or len(tensors) < 3:
        return "it is called in another way"
    query, key, value = tensors[:3]
    if reason := recognition.why_no_kernel(query, key, value, replaces=replaces):
        return reason
    if not query.dim() == key.dim() == value.dim() == 4 or not (query.numel() and key.numel()):
        return "its inputs are empty, or not 4-D"
    fit = key.shape[:3] == value.shape[:3] and (len(query), query.size(3)) == (len(key), key.size(3))
    if not fit or query.size(1) % key.size(1) or len(set(map(devices.matmul_dtype, (query, key, value)))) > 1:
        return "its keys or values do not match its queries"
    mask = tensors[3] if len(tensors) == 4 else keywords["attention_mask"]
    if mask is None:
        return ""
    if type(mask) not in (Tensor, Mask) or mask.dim() != 4 or mask.device != query.device or mask.requires_grad:
        return "its mask is not a constant of 4 dimensions"
    scores = (*query.shape[:3], key.size(2))
    shape = (*mask.shape[:3], min(mask.size(3), key.size(2))) if cuts_mask else mask.shape
    return "" if all(size in (1, full) for size, full in zip(shape, scores, strict=True)) else "its mask does not fit"


def _cut_to_keys(mask: Any, key: Tensor) -> Any:
    return mask[..., : key.size(2)] if mask is not None and mask.size(3) > key.size(2) else mask


def _sdpa_options(
    obeys_flag: bool, layer: nn.Module, query: Tensor, key: Tensor, mask: Any, keywords: dict[str, Any]
) -> AttentionOptions | Stock:
    for name in ("softcap", "position_bias", "s_aux", "cache", "head_mask"):
        if keywords.get(name) is not None:
            return Stock(f"it uses {name}")
    if keywords.get("output_attentions"):  # transformers warns that SDPA returns no weights
        return Stock("its weights were asked for")
    scale, is_causal = keywords.get("scaling"), keywords.get("is_causal")
    if is_causal and obeys_flag and (mask is not None or query.size(2) == 1 < key.size(2)):
        return Stock("it sets is_causal with a mask, or for one query")
    options = AttentionOptions(query.size(3) ** -0.5 if scale is None else scale, dropout=keywords.get("dropout", 0.0))
    is_causal = getattr(layer, "is_causal", True) if is_causal is None else is_causal
    if mask is not None or not is_causal or query.size(2) == 1:
        return options
    is_short = key.size(2) < query.size(2)
    return Stock("it is causal, with fewer keys than queries") if is_short else replace(options, right=0)


def _sdpa(cuts_mask: bool, obeys_flag: bool, layer: nn.Module, /, *tensors: Any, **keywords: Any) -> Any:
    """Runs the kernel in place of ``sdpa_attention_forward``. Returns (output, None), or ``Stock`` to fall back."""
    if reason := _why_not(tensors, keywords, cuts_mask, _REPLACED_IN_SDPA):
        return Stock(reason)
    query, key, value = tensors[:3]
    mask = _cut_to_keys(tensors[3] if tensors[3:] else keywords["attention_mask"], key)
    if isinstance(options := _sdpa_options(obeys_flag, layer, query, key, mask, keywords), Stock):
        return options
    if options.right == 0 and key.size(2) > query.size(2):
        # SDPA's causal mask is aligned top-left: further keys are the empty part of a static cache.
        key, value = key[:, :, : query.size(2)], value[:, :, : query.size(2)]
    if mask is not None and mask.dtype != torch.bool:
        if not devices.is_npu(query):
            # To broadcast a single KV head, SDPA takes its unfused math in some releases of torch.
            is_broadcast = keywords.get("enable_gqa") is False and key.size(1) < query.size(1)
            if not is_broadcast or torch._fused_sdp_choice(query, key, value) != SDPBackend.MATH.value:
                return _with_bias(query, key, value, replace(options, bias=mask))
            if mask.isinf().any():
                return Stock(_BIAS)
        if isinstance(as_attn_mask(mask), Stock):  # on an NPU, transformers would mask out every nonzero entry
            attn_mask = mask == -torch.inf
            options = replace(options, attn_mask=attn_mask, bias=mask.masked_fill(attn_mask, 0))
            mask = None
    output = _attend(layer, query, key, value, mask, options)
    return output if isinstance(output, Stock) else (output, None)


def _with_bias(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Any:
    """Calls SDPA with an additive mask, as transformers does, but without repeating the KV heads.

    Any other operator would treat fully masked rows differently.
    """
    assert options.bias is not None
    is_same = options.bias.dtype == query.dtype and query.size(3) == value.size(3) and not options.dropout
    output = sdpa.attend(query, key, value, options) if is_same and isinstance(options.scale, int | float) else None
    if output is None:
        return Stock(_BIAS)
    return output.transpose(1, 2).contiguous(), None


def _why_weights_are_needed(layer: nn.Module, keywords: dict[str, Any]) -> str:
    if keywords.get("output_attentions") or getattr(getattr(layer, "config", None), "output_attentions", False):
        return "its weights were asked for"
    hooks = [*layer._forward_hooks.values(), *layer._backward_hooks.values(), *layer._backward_pre_hooks.values()]
    hooks += nn.modules.module._global_forward_hooks.values()
    if "forward" in vars(layer):  # someone has wrapped it
        hooks.append(layer.forward)
    modules = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks)
    return (
        ""
        if all(module.startswith(_HOOKS_THAT_IGNORE_WEIGHTS) for module in modules)
        else "a hook may read its weights"
    )


def _inline(layer: nn.Module, *tensors: Any, cuts_mask: bool, **keywords: Any) -> Any:
    """Runs the kernel for a layer that computes attention in its own ``forward``, by SDPA or by a matmul formula."""
    if (formula := keywords.get("formula")) is None:
        return _sdpa(cuts_mask, True, layer, *tensors, **keywords)
    if reason := _why_not(tensors, keywords, cuts_mask, _REPLACED_IN_EAGER) or _why_weights_are_needed(layer, keywords):
        return Stock(reason)
    query, key, value, mask = tensors
    mask = _cut_to_keys(mask, key)
    output = _attend_as_eager(layer, query, key, value, mask, AttentionOptions(formula.scale, dropout=formula.dropout))
    if isinstance(output, Stock):
        return output
    form = shaped(*query.shape[:3], key.size(2), dtype=output.dtype)
    return output, Weights.of(lambda: formula.weights(query, key, mask), form, query, key)


def _eager(function: Function, recogniser: eager.Recogniser, layer: nn.Module, *tensors: Any, **keywords: Any) -> Any:
    """Runs the kernel in place of a model's eager attention function, if that computes standard attention.

    Returns the output and deferred weights, or ``Stock`` to fall back.
    """
    # A longer mask may pass here: a function that does not cut it fails the recogniser's numerical check.
    if reason := _why_not(tensors, keywords, True, _REPLACED_IN_EAGER) or _why_weights_are_needed(layer, keywords):
        return Stock(reason)
    query, key, value, mask = (*tensors, keywords.pop("attention_mask", None))[:4]
    if isinstance(found := _eager_options(recogniser, layer, (query, key, value, mask), keywords), Stock):
        return found
    options, plan = found
    output = _attend_as_eager(layer, query, key, value, _cut_to_keys(mask, key), options)
    if isinstance(output, Stock):
        return output
    if plan.weights_dtype is None:
        return output, None
    form = shaped(*query.shape[:3], key.size(2), dtype=plan.weights_dtype)
    return output, Weights.of(lambda: function(layer, query, key, value, mask, **keywords)[1], form, query, key)


def _eager_options(
    recogniser: eager.Recogniser, layer: nn.Module, tensors: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[AttentionOptions, eager.Plan] | Stock:
    query, key, value, mask = tensors
    if mask is not None and not mask.is_floating_point():
        return Stock(_NOT_ADDITIVE)
    plan = recogniser.plan(layer, {"query": query, "key": key, "value": value, "mask": mask}, keywords)
    if isinstance(plan, str):
        return Stock(plan)
    sinks = plan.find_sinks(layer, keywords)
    if sinks is not None and (reason := recognition.why_no_kernel(query, sinks)):
        return Stock(reason)
    return AttentionOptions(plan.scale, sinks=sinks, dropout=plan.dropout, softcap=plan.softcap), plan


def _attend_as_eager(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: AttentionOptions
) -> Any:
    """Runs the kernel, and keeps second derivatives working by the unfused formula.

    Scripts choose eager attention for those, and no fused operator has them.
    """
    query, key, value = devices.autocast_inputs(query, key, value)
    output = _attend(layer, query, key, value, mask, options)
    # The formula would draw another dropout mask. An NPU's operator refuses second derivatives by itself.
    if isinstance(output, Stock) or not output.requires_grad or options.dropout or devices.is_npu(output):
        return output

    def formula(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        return blocks.by_formula(query, key, value, replace(options, bias=mask, sinks=sinks)).transpose(1, 2)

    return with_second_derivatives(output, formula, query, key, value, options.sinks)


def as_attn_mask(mask: Tensor) -> Tensor | Stock:
    """Converts a mask of transformers to booleans in which True masks a key out, or to ``Stock`` if it is a bias."""
    if mask.dtype == torch.bool:
        return ~mask
    attn_mask = mask <= torch.finfo(mask.dtype).min
    # A fully masked row attends evenly to the keys masked by a finite number, but not to those masked by -inf.
    has_uneven_masked_row = (attn_mask.all(-1) & (mask == -torch.inf).any(-1)).any()
    return Stock("its mask holds a bias") if (attn_mask != (mask != 0)).any() | has_uneven_masked_row else attn_mask


def _attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: AttentionOptions) -> Any:
    """Runs the kernel on [batch, heads, seq, head_dim]. Returns [batch, seq, heads, head_dim], or ``Stock``."""
    if not isinstance(options.scale, int | float):
        return Stock(_TENSOR_SCALE)
    if options.dropout and query.device.type == "cpu":
        return Stock("it has dropout, which no fused kernel has on a CPU")
    is_whole = isinstance(mask, Mask) and mask.shape == (len(query), 1, query.size(2), key.size(2))
    if is_whole and mask.is_pattern_for(layer):
        left, right, packing, padding = mask.pattern
        options = replace(options, left=left, right=right, attn_mask=padding, shared=mask.shared)
        if packing is not None:
            parts = [part.transpose(1, 2).flatten(0, 1) for part in (query, key, value)]
            return attend_packed(parts[0], parts[1], parts[2], packing, packing, options).unflatten(0, (len(query), -1))
    elif mask is not None:
        if isinstance(attn_mask := as_attn_mask(mask), Stock):
            return attn_mask
        options = replace(options, attn_mask=attn_mask)
    output = attend(query, key, value, options, inference=not getattr(layer, "training", True))
    if mask is not None and mask.dtype != torch.bool:
        output = eager.with_blank_rows_as_eager(output, query, key, value, options)
    return output.transpose(1, 2).contiguous()
