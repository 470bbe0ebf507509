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


def sparse_attention(line: CommandLine) -> None:
    if line.size("context") > 1 or not line.get("--num-experts", int, 0) or "--q-lora-rank" not in line:
        raise Refused("It is built only with experts and --q-lora-rank, and without context parallelism.")
    magnitudes = line.get("--rope-scaling-mscale", float, 1.0), line.get("--rope-scaling-mscale-all-dim", float, 0.0)
    if line.has("--rope-scaling-type", "yarn") and magnitudes[0] != magnitudes[1]:
        raise Refused("With YaRN, it is built only for equal --rope-scaling-mscale and --rope-scaling-mscale-all-dim.")
    is_absorbed = "--enable-mla-absorb" in line and ("--use-sparse-flash-attn" in line or "--mla-mm-split" in line)
    if "--use-sparse-flash-attn" in line and not is_absorbed:
        raise Refused("With --use-sparse-flash-attn, MindSpeed-LLM uses the indexer only under --enable-mla-absorb.")
    if is_absorbed:  # MindSpeed-LLM's other path gives the indexer the latent queries before their norm
        line.features["index_reads_norm"] = True
    if (every := line.get("--index-topk-freq", int, 1)) > 1:
        if line.get("--mtp-num-layers", int, 0) or "--noop-layers" in line:
            raise Refused("Layers that share an indexer are not built with multi-token prediction or --noop-layers.")
        line.features["index_sharing"] = every, max(line.get("--index-skip-topk-offset", int, 2), 1)
    is_fused = "--use-fused-lightning-indexer" in line or "--use-fused-lightning-indexer-loss" in line
    if line.size("tensor") > 1 and not is_fused:
        line.warning = (
            "The indexer learns from all heads. In MindSpeed-LLM's unfused loss each rank's sees only its own."
        )
    line.put("--dsa-indexer-n-heads", line.positive("--index-n-heads", 64))
    line.put("--dsa-indexer-head-dim", line.positive("--index-head-dim", 128))
    line.put("--dsa-indexer-topk", line.positive("--index-topk", 2048))
    line.put("--dsa-indexer-loss-coeff", line.get("--indexer-loss-coeff", float, 1.0))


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
