"""Generates the gallery's data sets and tiny models, each in a folder of its own under the one that is given.

The text follows a small grammar, and each class of images has its own colour. A model learns both within a few steps,
so that a wrong update shows in the next loss.
"""

from __future__ import annotations

import json
import pickle
import random
import struct
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (120, 120, 120)}
ANIMALS = ["fox", "owl", "cat", "hen", "eel", "ant"]
VERBS = ["sees", "follows", "feeds", "hides from"]
VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS, HEADS, KEY_HEADS = 320, 64, 128, 2, 4, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def sentences(most: int) -> str:
    pick = random.choice
    return " ".join(
        f"the {pick(list(COLOURS))} {pick(ANIMALS)} {pick(VERBS)} the {pick(ANIMALS)} ."
        for _ in range(random.randint(1, most))
    )


def write_rows(file: Path, rows: list[dict]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def text(folder: Path) -> None:
    write_rows(folder / "train.jsonl", [{"text": sentences(5)} for _ in range(64)])


def wikitext(folder: Path) -> None:
    """Our text, under the name of WikiText's configuration."""
    write_rows(folder / "train.jsonl", [{"text": sentences(8)} for _ in range(1600)])
    card = "---\nconfigs:\n- config_name: wikitext-103-raw-v1\n  data_files: train.jsonl\n---\n"
    (folder / "README.md").write_text(card)


def words(folder: Path) -> None:
    for split in ("train", "valid", "test"):
        (folder / f"{split}.txt").write_text(
            "".join(f"the red fox sees the {random.choice(ANIMALS)}\n" * 2 for _ in range(30))
        )


def characters(folder: Path) -> None:
    """Token files as nanoGPT and llama2.c read them."""
    for split in ("train", "val"):
        np.array([ord(letter) for _ in range(100) for letter in sentences(3)], np.uint16).tofile(
            folder / f"{split}.bin"
        )
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 128}))


def instructions(folder: Path) -> None:
    write_rows(folder / "train.jsonl", [{"instruction": sentences(1), "output": sentences(3)} for _ in range(64)])


def prompts(folder: Path) -> None:
    write_rows(folder / "train.jsonl", [{"prompt": sentences(2)} for _ in range(32)])


def preferences(folder: Path) -> None:
    rows = [
        {"prompt": sentences(1), "chosen": f" {sentences(2)}", "rejected": f" {sentences(1)[::-1]}"} for _ in range(64)
    ]
    write_rows(folder / "train.jsonl", rows)


def images(folder: Path) -> None:
    """A folder for each class, and a table of captions."""
    captions = ["filepath\ttitle"]
    for split, count in (("train", 12), ("validation", 2)):
        for name, colour in COLOURS.items():
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = np.random.normal(colour, 20, (32, 32, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / split / name / f"{index}.png")
                captions += [f"images/train/{name}/{index}.png\ta {name} square"] * (split == "train")
    (folder / "captions.tsv").write_text("\n".join(captions) + "\n")


def digits(folder: Path) -> None:
    """Files in MNIST's format and of its size, which programs assume. The digit n is a bar in row 2n."""
    for prefix, count in (("train", 60000), ("t10k", 100)):
        labels, pixels = np.random.randint(10, size=count, dtype=np.uint8), np.zeros((count, 28, 28), np.uint8)
        pixels[np.arange(count), 2 * labels] = 255
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *pixels.shape) + pixels.tobytes())
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


def tokenizer(folder: Path) -> None:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([sentences(5) for _ in range(200)], trainer)
    bpe.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **special}
    config["model_input_names"] = ["input_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def random_weights(
    shapes: dict[str, tuple[int, ...]], layer_prefix: str, layers: int = LAYERS
) -> dict[str, torch.Tensor]:
    """A name that starts with a dot is in every layer. The scale is large enough for attention to matter."""
    return {
        f"{layer_prefix}.{layer}{name}.weight" if name[0] == "." else f"{name}.weight": (
            torch.ones(shape) if len(shape) == 1 else torch.randn(shape) / shape[1] ** 0.5
        )
        for name, shape in shapes.items()
        for layer in range(layers)
    }


def llama(folder: Path) -> None:
    """The files are written by hand, in the form that transformers reads from 4.47 on."""
    tokenizer(folder)
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS, "max_position_embeddings": 256, "rope_theta": 10000.0,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "float32",
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    keys = HIDDEN // HEADS * KEY_HEADS
    shapes = {
        "model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN),
        ".input_layernorm": (HIDDEN,), ".post_attention_layernorm": (HIDDEN,),
        ".self_attn.q_proj": (HIDDEN, HIDDEN), ".self_attn.k_proj": (keys, HIDDEN), ".self_attn.v_proj": (keys, HIDDEN),
        ".self_attn.o_proj": (HIDDEN, HIDDEN), ".mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        ".mlp.up_proj": (INTERMEDIATE, HIDDEN), ".mlp.down_proj": (HIDDEN, INTERMEDIATE),
    }  # fmt: skip
    save_file(random_weights(shapes, "model.layers"), folder / "model.safetensors", {"format": "pt"})


def litgpt_llama(folder: Path) -> None:
    tokenizer(folder)
    config = {
        "name": "tiny", "block_size": 256, "vocab_size": VOCABULARY, "padded_vocab_size": VOCABULARY, "n_embd": HIDDEN,
        "intermediate_size": INTERMEDIATE, "n_layer": LAYERS, "n_head": HEADS, "n_query_groups": KEY_HEADS,
        "rotary_percentage": 1.0, "parallel_residual": False, "bias": False, "norm_class_name": "RMSNorm",
        "mlp_class_name": "LLaMAMLP",
    }  # fmt: skip
    (folder / "model_config.yaml").write_text(json.dumps(config))
    shapes = {
        "transformer.wte": (VOCABULARY, HIDDEN), "transformer.ln_f": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN),
        ".norm_1": (HIDDEN,), ".norm_2": (HIDDEN,), ".attn.qkv": (HIDDEN // HEADS * (HEADS + 2 * KEY_HEADS), HIDDEN),
        ".attn.proj": (HIDDEN, HIDDEN), ".mlp.fc_1": (INTERMEDIATE, HIDDEN), ".mlp.fc_2": (INTERMEDIATE, HIDDEN),
        ".mlp.proj": (HIDDEN, INTERMEDIATE),
    }  # fmt: skip
    torch.save(random_weights(shapes, "transformer.h"), folder / "lit_model.pth")


def fsdp2_checkpoint(folder: Path) -> None:
    """Weights for PyTorch's FSDP2 example, and an optimizer state that overrides nothing."""
    shapes = {
        "tok_embeddings": (1024, 16), "pos_embeddings": (64, 16), "norm": (16,), "output": (1024, 16),
        ".attention_norm": (16,), ".ffn_norm": (16,), ".feed_forward.w1": (64, 16), ".feed_forward.w2": (16, 64),
        **{f".attention.{name}": (16, 16) for name in ("wq", "wk", "wv", "wo")},
    }  # fmt: skip
    weights = random_weights(shapes, "layers", layers=10)
    biased = [name for name in weights if "norm" in name or "feed_forward" in name]
    biases = {name.replace(".weight", ".bias"): torch.zeros(len(weights[name])) for name in biased}
    torch.save(weights | biases, folder / "model_state_dict.pt")
    torch.save({"param_groups": [], "state": {}}, folder / "optim_state_dict.pt")


DATA_SETS = [
    text, wikitext, words, characters, instructions, prompts, preferences, images, digits, llama, litgpt_llama,
    fsdp2_checkpoint,
]  # fmt: skip

if __name__ == "__main__":
    for generate in DATA_SETS:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        destination = Path(sys.argv[1], generate.__name__)
        destination.mkdir(parents=True)
        generate(destination)
