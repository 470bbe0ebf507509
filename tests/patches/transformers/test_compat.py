"""Audio features and masks under --enable compat-data. tests/backends has the masks of 4.57, and images."""

import inspect

import numpy as np
import pytest
import torch
import transformers

import autopatch
import limits
from stock import fails_on_stock

pytestmark = [pytest.mark.patched(options=["--enable=compat*"], stock=True), pytest.mark.xdist_group("compat")]


@fails_on_stock("no stft")
def test_whisper():
    extractor, rng = transformers.WhisperFeatureExtractor(chunk_length=2), np.random.default_rng(0)
    tone = np.sin(np.arange(20000) / 7).astype(np.float32)
    audio = [tone + rng.normal(0, 0.05, 20000).astype(np.float32), rng.normal(0, 0.1, 9000).astype(np.float32)]
    name = "transformers.WhisperFeatureExtractor._torch_extract_fbank_features"
    expected = autopatch.original(name)(extractor, np.stack([np.pad(x, (0, 32000 - len(x))) for x in audio]))
    with limits.Ascend():
        found = extractor(audio, sampling_rate=16000, return_tensors="np").input_features
        alone = extractor._torch_extract_fbank_features(np.pad(audio[0], (0, 12000)), "cuda")
    assert found.dtype == alone.dtype == np.float32 and alone.shape == expected[0].shape
    assert abs(found - expected).max() < 5e-5 and abs(alone - expected[0]).max() < 5e-5


def custom_mask(pattern):
    config = transformers.LlamaConfig(attn_implementation="sdpa")
    padding = torch.arange(7) >= torch.tensor([[0], [2]])
    with limits.no_vmap():
        create = transformers.masking_utils.create_causal_mask
        places = {"cache_position": torch.arange(7)} if "cache_position" in inspect.signature(create).parameters else {}
        mask = create(config, torch.zeros(2, 7, 1), padding, **places, past_key_values=None, or_mask_function=pattern)
        mask = mask.clone()
    return mask, padding


@pytest.mark.needs("transformers>=5")
@fails_on_stock("no vmap")
def test_a_custom_mask():
    is_image = torch.tensor([[0, 1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0]]).bool()
    found, padding = custom_mask(lambda b, h, q, k: is_image[b, q] & is_image[b, k])
    expected = (torch.ones(7, 7).tril().bool() | (is_image[:, :, None] & is_image[:, None])) & padding[:, None]
    assert torch.equal(found, expected[:, None])


@pytest.mark.needs("transformers>=5")
@fails_on_stock("no vmap")
def test_a_mask_function_that_does_not_broadcast():
    with pytest.raises(autopatch.AutopatchError, match=r"compat-data\.masks"):
        custom_mask(lambda b, h, q, k: (q + k).max() > 8)
