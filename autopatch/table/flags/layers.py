"""Translates MindSpeed-LLM's layer specs, and its flags for attention and for multi-token prediction."""

from __future__ import annotations

from autopatch.table.flags.command_line import CommandLine, Refused


def unread_by_llm(line: CommandLine) -> None:
    if line.is_for_llm():
        line.warning = "Remove the flag to get MindSpeed-LLM's model."


def attention_scalar(line: CommandLine) -> None:
    line.attributes["softmax_scale"] = line.positive("--query-pre-attn-scalar") ** -0.5


def window(line: CommandLine) -> None:
    line.put("--window-size", f"{line.positive('--sliding-window')},0")


def window_in_every_other_layer(line: CommandLine) -> None:
    """MindSpeed-LLM cuts this window out of the data loader's mask, and only two flags make the loader build one."""
    size = line.positive("--interleave-sliding-window")
    has_mask = line.has("--tokenizer-padding-side", "left") or line.has("--attention-mask-type", "general")
    if size < line.get("--seq-length", int) and (not has_mask or "--reset-attention-mask" in line):
        raise Refused("MindSpeed-LLM would not apply it here. For a window, give --window-size.")
    if "--sliding-window" in line:
        raise Refused("It is not built together with --sliding-window.")
    line.put("--window-size", f"{size - 1},0")
    line.put("--window-attn-skip-freq", 2)


def norms_across_heads(line: CommandLine) -> None:
    if line.size("tensor") > 1:
        raise Refused("As in MindSpeed-LLM, its norms need every head on one rank, and so no tensor parallelism.")


def gated_delta_net(line: CommandLine) -> None:
    if "--mtp-num-layers" in line and line.get("--mtp-num-layers", int):
        raise Refused("Megatron's gated delta net has no multi-token prediction.")
    if not (line.has("--normalization", "RMSNorm") and "--swiglu" in line and "--disable-bias-linear" in line):
        raise Refused("It is built only with RMSNorm, --swiglu and --disable-bias-linear.")
    line.put("--linear-attention-freq", line.positive("--full-attention-interval"))
    line.put("--linear-conv-kernel-dim", line.get("--mamba-d-conv", int, 4))


def prediction_input(line: CommandLine) -> None:
    layers = line.get("--mtp-num-layers", int)
    if not layers:
        line.drop("--mtp-num-layers")
    elif line.is_for_llm():
        if layers > 1:
            raise Refused("In MindSpeed-LLM each layer predicts from the unnormalised output of the one before.")
        if any(name in line.features for name in ("logit_scale", "logit_cap", "hidden_size_embedding_scale")):
            raise Refused("MindSpeed-LLM scales the embeddings or logits of the main prediction only.")
        line.features["predict_before_final_norm"] = True
