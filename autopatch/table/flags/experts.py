"""Translates MindSpeed's flags for experts and their routers."""

from __future__ import annotations

from itertools import groupby

from autopatch.table.flags.command_line import CommandLine, Refused

_BALANCING = "--moe-router-load-balancing-type"
_BIAS = "--moe-router-enable-expert-bias"
_CAPACITY = "--moe-expert-capacity-factor"
_PRE_SOFTMAX = "--moe-router-pre-softmax"
_SCALING = "--moe-router-topk-scaling-factor"


def dense_layers(line: CommandLine) -> None:
    """Layer i has experts if i >= k and the frequency divides i. With k = 0, MindSpeed-LLM ignores the frequency."""
    if not line.get("--num-experts", int, 0):
        return
    first, every = line.get("--first-k-dense-replace", int), line.get("--moe-layer-freq", int, 1)
    layers = range(line.get("--num-layers", int))
    pattern = [int(not (first and every) or (index >= first and index % every == 0)) for index in layers]
    line.put("--moe-layer-freq", "+".join(f"[{kind}]*{len(list(run))}" for kind, run in groupby(pattern)))


def shared_experts(line: CommandLine) -> None:
    if (count := line.get("--n-shared-experts", int)) and "--moe-shared-expert-intermediate-size" not in line:
        size = line.get("--moe-ffn-hidden-size", int, 0) or line.get("--ffn-hidden-size", int)
        line.put("--moe-shared-expert-intermediate-size", count * size)


def experts_over_tensor_ranks(line: CommandLine) -> None:
    ranks = line.get("--expert-model-parallel-size", int, 1) * line.get("--tensor-model-parallel-size", int, 1)
    line.put("--expert-model-parallel-size", ranks)
    line.put("--expert-tensor-parallel-size", 1)


def capacity_is_per_rank(line: CommandLine) -> None:
    if _CAPACITY in line and line.get("--tensor-model-parallel-size", int, 1) > 1:
        raise Refused(f"It applies {_CAPACITY} to all tensor-parallel ranks' tokens, and Megatron to each rank's.")


def normalize_weights(line: CommandLine) -> None:
    """Megatron's weights already sum to 1, unless one of these flags is given or there is only one to a token."""
    if line.get(_BALANCING, str, "aux_loss") != "aux_loss":
        return
    if any(flag in line for flag in (_PRE_SOFTMAX, _SCALING, _CAPACITY)) or line.get("--moe-router-topk", int, 2) == 1:
        line.features["normalize_routing"] = True


def softmax_topk(line: CommandLine) -> None:
    """Normalising the top k of a softmax gives the softmax of the top k, which is Megatron's default."""
    if _BIAS in line:  # Megatron's config allows the bias only with sigmoid scores
        line.features["softmax_with_bias"] = True
    line.drop(_BIAS, _PRE_SOFTMAX, "--moe-router-score-function")
    if "--norm-topk-prob" not in line:
        line.put(_PRE_SOFTMAX)


def identity_experts(line: CommandLine) -> None:
    has_shared_expert = "--moe-shared-expert-intermediate-size" in line
    if "shortcut_experts" not in line.features or line.values(_BALANCING) != ["softmax_topk"] or has_shared_expert:
        raise Refused("It is built only for LongCat's layer spec, with softmax_topk and no shared expert.")


def unused_bias(line: CommandLine) -> None:
    if line.get("--moe-router-score-function", str, "softmax") == "softmax":
        line.drop(_BIAS)


def balance_routed_tokens(line: CommandLine) -> None:
    """The two counts differ only if a bias or groups keep a token from its best experts."""
    kinds = line.values(_BALANCING) or ["aux_loss"]
    has_loss = "--moe-aux-loss-coeff" in line and kinds in (["aux_loss"], ["seq_aux_loss"])
    has_groups = 0 < line.get("--moe-router-group-topk", int, 0) < line.get("--moe-router-num-groups", int, 1)
    if has_loss and (_BIAS in line or has_groups):
        if _CAPACITY in line and kinds == ["aux_loss"]:
            raise Refused("With a bias or groups, its loss counts the tokens that were routed before any was dropped.")
        line.features["balance_routed_tokens"] = True


def fixed_routes(line: CommandLine) -> None:
    if not line.is_for_llm():
        raise Refused(
            "Only MindSpeed-LLM's version is built, and MindSpeed's also moves the weights. "
            "For an even load, give --moe-router-force-load-balancing."
        )
    line.features["fixed_routes"] = True
