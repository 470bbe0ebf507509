"""Translates MindSpeed's flags for experts and their routers."""

from __future__ import annotations

from itertools import groupby

from autopatch.table.flags import layers
from autopatch.table.flags.command_line import CommandLine, Refused

_BALANCING = "--moe-router-load-balancing-type"
_BIAS = "--moe-router-enable-expert-bias"
_CAPACITY = "--moe-expert-capacity-factor"
_PADDING = "--moe-pad-expert-input-to-capacity"
_PRE_SOFTMAX = "--moe-router-pre-softmax"
_SCALING = "--moe-router-topk-scaling-factor"


def dense_layers(line: CommandLine) -> None:
    """Layer i has experts if i >= k and the frequency divides i. With k = 0, MindSpeed-LLM ignores the frequency."""
    if not line.get("--num-experts", int, 0):
        return
    first, every = line.get("--first-k-dense-replace", int), line.get("--moe-layer-freq", int, 1)
    indices = range(line.get("--num-layers", int))
    pattern = [int(not (first and every) or (index >= first and index % every == 0)) for index in indices]
    line.put("--moe-layer-freq", "+".join(f"[{kind}]*{len(list(run))}" for kind, run in groupby(pattern)))


def frequency_unread_by_llm(line: CommandLine) -> None:
    if line.values("--moe-layer-freq") not in (["1"], ["-1"]):
        layers.unread_by_llm(line)


def shared_experts(line: CommandLine) -> None:
    if (count := line.get("--n-shared-experts", int)) and "--moe-shared-expert-intermediate-size" not in line:
        size = line.get("--moe-ffn-hidden-size", int, 0) or line.get("--ffn-hidden-size", int)
        line.put("--moe-shared-expert-intermediate-size", count * size)


def experts_over_tensor_ranks(line: CommandLine) -> None:
    ranks = line.size("expert") * line.size("tensor")
    line.put("--expert-model-parallel-size", ranks)
    line.put("--expert-tensor-parallel-size", 1)


def capacity_across_ranks(line: CommandLine) -> None:
    """With alltoall_seq all tensor-parallel ranks' tokens share one capacity. Megatron gives each rank its own."""
    if line.get(_CAPACITY, float, -1.0) < 0 or line.size("tensor") == 1:
        return
    if _BIAS in line or "--seq-aux" in line or line.has(_BALANCING, "seq_aux_loss"):
        raise Refused(
            "One capacity for all tensor-parallel ranks is not built with a bias or a loss for each sequence."
        )
    line.drop(_PADDING)  # padding has no weight, and would need the same number of tokens from every rank
    line.features["capacity_across_ranks"] = True


def capacity_of_context_ranks(line: CommandLine) -> None:
    if line.size("context") > 1 and (
        line.get(_CAPACITY, float, -1.0) >= 0 or line.has("--moe-model-type", "deepspeed_moe")
    ):
        line.warning = (
            "Each context-parallel rank drops tokens by itself. A rank holds other tokens here than with this "
            "algorithm of MindSpeed's, so other tokens are dropped."
        )


def experts_with_biases(line: CommandLine) -> None:
    line.put("--no-bias-swiglu-fusion" if "--swiglu" in line else "--no-bias-gelu-fusion")
    if line.size("tensor") > 1 and "--expert-tensor-parallel-size" not in line:
        line.put("--expert-tensor-parallel-size", 1)


def gshard_gate(line: CommandLine) -> None:
    has_loss = line.get("--moe-aux-loss-coeff", float, 0.0) or "--moe-z-loss-coeff" in line
    if line.get("--moe-router-topk", int, 2) != 2 or has_loss or "--use-legacy-models" in line:
        raise Refused("It is built only for 2 experts a token, without a router loss or --use-legacy-models.")
    if line.get("--num-experts", int, 0):
        line.put(_CAPACITY, line.get("--moe-train-capacity-factor", float, 1.0))
        line.put("--moe-token-dispatcher-type", "alltoall")
        line.put("--moe-router-dtype", "fp32")
        line.drop(_PADDING)
        line.features["gshard_gate"] = True


def limited_groups(line: CommandLine) -> None:
    if line.get("--micro-batch-size", int) > 1 or line.size("tensor") * line.size("context") > 1:
        raise Refused("Its losses are built only for a micro-batch of 1, without tensor or context parallelism.")
    if _CAPACITY in line or _BIAS in line:
        raise Refused("It has no capacity and no bias.")
    line.positive("--moe-router-group-topk")
    line.put("--moe-router-num-groups", line.get("--moe-router-num-groups", int, line.size("expert")))
    if "--norm-topk-prob" in line and line.get("--moe-router-topk", int, 2) > 1:
        line.features["normalize_routing"] = True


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
    if "shortcut_experts" not in line.features or not line.has(_BALANCING, "softmax_topk") or has_shared_expert:
        raise Refused("It is built only for LongCat's layer spec, with softmax_topk and no shared expert.")


def unused_bias(line: CommandLine) -> None:
    if line.get("--moe-router-score-function", str, "softmax") == "softmax":
        line.drop(_BIAS)


def balance_routed_tokens(line: CommandLine) -> None:
    """The two counts differ only if a bias, groups or a capacity keep a token from its best experts."""
    kind = " ".join(line.values(_BALANCING) or ["aux_loss"])
    if kind not in ("aux_loss", "seq_aux_loss") or not line.get("--moe-aux-loss-coeff", float):
        return
    if line.has("--moe-router-score-function", "sigmoid") and line.has("--moe-router-topk", "1"):
        raise Refused("With one expert a token, the loss of Megatron 0.12 did not normalise sigmoid scores.")
    has_groups = 0 < line.get("--moe-router-group-topk", int, 0) < line.get("--moe-router-num-groups", int, 1)
    is_steered, drops = _BIAS in line or has_groups, line.get(_CAPACITY, float, -1.0) >= 0
    if drops and (_PADDING in line if kind == "seq_aux_loss" else is_steered):
        raise Refused(f"Together with {_CAPACITY}, its loss counts tokens in a way that is not built.")
    if is_steered or (drops and kind == "seq_aux_loss"):
        line.features["balance_routed_tokens"] = True


def fixed_routes(line: CommandLine) -> None:
    if not line.is_for_llm():
        raise Refused(
            "Only MindSpeed-LLM's version is built, and MindSpeed's also moves the weights. "
            "For an even load, give --moe-router-force-load-balancing."
        )
    line.features["fixed_routes"] = True
