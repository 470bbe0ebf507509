"""Tiny multimodal models, each with a batch whose images and sounds lie across the ranks' shards."""

import torch
import transformers

import beside_stock
from sweeps import tiny

IMAGE, AUDIO, IMAGE_START, AUDIO_START, END = range(tiny.VOCABULARY - 5, tiny.VOCABULARY)
TEXT = {
    "vocab_size": tiny.VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
}  # fmt: skip
if beside_stock.is_before("5.0"):
    TEXT["rope_scaling"] = TEXT.pop("rope_parameters")
VISION = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
WIDE_VISION = {**VISION, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def _with_images():
    inputs = tiny.batch("right", tokens=45)
    inputs["input_ids"][:, 18:26] = torch.tensor([IMAGE_START, *[IMAGE] * 6, END])
    return {**inputs, "pixel_values": _noise(48, 96), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}


def _seeded(kind, **fields):
    torch.manual_seed(0)
    return kind(kind.config_class(**fields)).train()


def _vision_language(kind, vision, **text):
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": END}
    inputs = _with_images()
    if not beside_stock.is_before("5.3"):
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    return _seeded(kind, text_config={**TEXT, **text}, vision_config=vision, **tokens), inputs


def qwen2_vl():
    return _vision_language(
        transformers.Qwen2VLForConditionalGeneration, {**VISION, "embed_dim": 32, "hidden_size": 64}
    )


def qwen3_vl():
    """It adds to the hidden states between layers."""
    vision = {**WIDE_VISION, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return _vision_language(transformers.Qwen3VLForConditionalGeneration, vision, head_dim=16)


def omni_thinker():
    audio = {"num_mel_bins": 8, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "d_model": 32}
    built = _seeded(
        transformers.Qwen2_5OmniThinkerForConditionalGeneration,
        text_config=TEXT,
        vision_config={**WIDE_VISION, "window_size": 16, "fullatt_block_indexes": [1]},
        audio_config={**audio, "output_dim": 64},
        image_token_index=IMAGE,
        audio_token_index=AUDIO,
        vision_start_token_id=IMAGE_START,
        audio_start_token_id=AUDIO_START,
        audio_end_token_id=END,
    )
    inputs = _with_images()
    inputs["input_ids"][:, 9:16] = torch.tensor([AUDIO_START, *[AUDIO] * 5, END])
    return built, {**inputs, "input_features": _noise(2, 8, 20), "feature_attention_mask": torch.ones(2, 20).long()}
