"""Converts a model between Hugging Face's files and a Megatron checkpoint, with mbridge. See docs/weights.md.

torchrun -m autopatch examples/convert_weights.py to-megatron HuggingFaceTB/SmolLM2-135M smol
torchrun -m autopatch examples/convert_weights.py to-hf HuggingFaceTB/SmolLM2-135M tuned-hf --checkpoint tuned
"""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from mbridge import AutoBridge
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import AutoConfig, AutoModelForCausalLM

TRACKER = "latest_checkpointed_iteration.txt"
TOKENIZER_FILES = ("*token*", "vocab.*", "merges.txt", "chat_template.*", "generation_config.json")
TOLERANCE = 1e-4  # of the largest logit


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("direction", choices=["to-megatron", "to-hf"])
    parser.add_argument("model", help="the original Hugging Face model: a name on the Hub, or a folder")
    parser.add_argument("output", type=Path, help="a folder that is new or empty")
    parser.add_argument("--checkpoint", type=Path, help="for to-hf, the folder that Megatron saved to")
    parser.add_argument("--no-check", action="store_true", help="for to-megatron, do not compare the logits")
    for name, kind in (("--tp", "tensor"), ("--pp", "pipeline"), ("--ep", "expert")):
        parser.add_argument(name, type=int, default=1, help=f"the {kind}-parallel size while converting")
    args = parser.parse_args()
    if (args.direction == "to-hf") != (args.checkpoint is not None):
        parser.error("to-hf needs --checkpoint, and to-megatron takes none")
    if args.checkpoint and not (args.checkpoint / TRACKER).is_file():
        parser.error(f"{args.checkpoint} has no {TRACKER}: name the folder that was given to --save")
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"{args.output} is not an empty folder")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    return args


def load(source, dtype):
    """Returns mbridge's converter and this rank's part of the Megatron model, with the weights in ``source``."""
    bridge = AutoBridge.from_pretrained(source, dtype=dtype)
    (model,) = bridge.get_model(weight_path=source, bf16=False)  # bf16=True would add a wrapper that casts
    return bridge, model


@torch.no_grad()
def logits_gap(model, source):
    """Returns the largest difference from transformers' logits on random tokens, and the largest logit."""
    tokens = torch.randint(model.vocab_size, (1, 64), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(64, device="cuda")[None]

    def forward_step(_batches, model):
        return model(tokens.cuda(), positions, None, runtime_gather_output=True), lambda logits, **_: logits

    outputs = get_forward_backward_func()(
        forward_step_func=forward_step, data_iterator=None, model=model.eval(), num_microbatches=1, seq_length=64,
        micro_batch_size=1, forward_only=True, collect_non_loss_data=True,
    )  # fmt: skip
    figures = [None]
    if dist.get_rank() == dist.get_world_size() - 1:  # it is in the last pipeline stage
        expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(tokens).logits
        figures = [((outputs[0].cpu() - expected).abs().max().item(), expected.abs().max().item())]
    dist.broadcast_object_list(figures, src=dist.get_world_size() - 1)
    return figures[0]


def flags(bridge, model):
    """Returns the flags with which pretrain_gpt.py builds the same model, one to a line."""
    config, rope = model.config, getattr(bridge.hf_config, "rope_scaling", None) or {}
    fields = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels add_qkv_bias "
    fields += "qk_layernorm normalization attention_dropout hidden_dropout"
    if config.num_moe_experts:
        fields += " moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax moe_grouped_gemm moe_aux_loss_coeff"
        fields += " moe_token_dispatcher_type moe_shared_expert_intermediate_size moe_shared_expert_gate"
    values = {name: getattr(config, name, None) for name in fields.split()}
    values |= dict.fromkeys(["group_query_attention", "disable_bias_linear", "swiglu"], True)
    values |= {
        "num_experts": config.num_moe_experts,
        "norm_epsilon": config.layernorm_epsilon,
        "position_embedding_type": "rope",
        "max_position_embeddings": model.max_sequence_length,
        "rotary_base": int(model.rotary_base),
        "use_rope_scaling": model.rotary_scaling,
        "padded_vocab_size": model.vocab_size,
        "untie_embeddings_and_output_weights": not model.share_embeddings_and_output_weights,
    }
    if "factor" in rope and not (model.rotary_scaling and rope["factor"] == 8):
        return None  # pretrain_gpt.py parses flags for other scalings, but does not give them to the model
    given = {
        name.replace("_", "-"): value for name, value in values.items() if value is not None and value is not False
    }
    return "".join(f"--{name}\n" if value is True else f"--{name} {value}\n" for name, value in given.items())


def to_megatron(source, output, check=True):
    bridge, model = load(source, torch.float32 if check else AutoConfig.from_pretrained(source).dtype or torch.float32)
    if check:
        gap, largest = logits_gap(model, source)
        say(f"The logits differ from transformers' by at most {gap:.1e}. The largest is {largest:.1f}.")
        if not gap <= TOLERANCE * largest:
            raise SystemExit("The Megatron model does not compute what transformers does, so nothing was written.")
    # Megatron takes a "release" checkpoint for weights alone, and reorders the heads of one with no version.
    (output / "release").mkdir(parents=True, exist_ok=True)
    state = {"model": model.sharded_state_dict(), "checkpoint_version": 3.0}
    dist_checkpointing.save(state, str(output / "release"))
    if dist.get_rank() == 0:
        (output / TRACKER).write_text("release")
        if text := flags(bridge, model):
            (output / "flags.txt").write_text(text)
        else:
            say("There is no flags.txt, because pretrain_gpt.py cannot scale the rotary embedding as this model does.")


def to_hf(source, checkpoint, output):
    bridge, model = load(source, AutoConfig.from_pretrained(source).dtype or torch.float32)
    latest = (checkpoint / TRACKER).read_text(encoding="utf-8-sig").strip()
    folder = checkpoint / (latest if latest == "release" else f"iter_{int(latest):07d}")
    model.load_state_dict(dist_checkpointing.load({"model": model.sharded_state_dict()}, str(folder))["model"])
    bridge.save_weights([model], str(output))
    if dist.get_rank() == 0:
        for path in {path for pattern in TOKENIZER_FILES for path in Path(source).glob(pattern) if path.is_file()}:
            shutil.copyfile(path, output / path.name)


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def main():
    args = parse_arguments()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(args.tp, args.pp, expert_model_parallel_size=args.ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    source = args.model
    if not Path(source).is_dir():  # mbridge itself downloads only the config
        source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors", *TOKENIZER_FILES])
    dist.barrier()  # every rank has seen the output folder empty
    if args.direction == "to-megatron":
        to_megatron(source, args.output, check=not args.no_check)
    else:
        to_hf(source, args.checkpoint, args.output)
    dist.barrier()
    say(f"Wrote {args.output}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
