"""The data pipeline under --enable compat-data. "meta" plays the accelerator: its tensors have no values."""

import inspect
import os
import pickle
from contextlib import contextmanager, suppress

import datasets
import numpy as np
import torch
import transformers

import autopatch
import checks
import limits
import workers

ROWS = datasets.Dataset.from_dict({"n": [1, 2, 3, 4]})
IS_PATCHED = bool(autopatch.status()["rules"])


@contextmanager
def default_device(name):
    torch.set_default_device(name)
    try:
        yield
        assert torch.empty(0).device.type == name
    finally:
        torch.set_default_device(None)


def total(row):
    return {"total": torch.ones(row["n"]).sum().item()}


def check_map_and_filter_run_on_the_cpu():
    """Stock: meta tensors"""
    with default_device("meta"):
        for processes in (None, 2):
            assert list(ROWS.map(total, num_proc=processes)["total"]) == [1, 2, 3, 4]
        assert list(ROWS.filter(lambda row: total(row)["total"] > 2)["n"]) == [3, 4]
        assert list(datasets.DatasetDict(train=ROWS).map(total)["train"]["total"]) == [1, 2, 3, 4]


def check_streams_run_on_the_cpu():
    """Stock: only available on CPU"""
    stream = pickle.loads(pickle.dumps(ROWS.to_iterable_dataset().map(total)))
    with default_device("meta"):
        found = [(row["total"], torch.empty(0).is_meta) for row in stream.filter(lambda row: total(row)["total"] > 2)]
    assert found == [(3, True), (4, True)]


def check_the_default_is_restored_after_an_error():
    with default_device("meta"), suppress(ZeroDivisionError):
        ROWS.map(lambda row: 1 / 0)


def check_on_cpu_with_a_generator():
    @autopatch.on_cpu
    def items():
        try:
            yield (yield torch.empty(0).device.type)
        except KeyError:
            yield torch.empty(0).device.type

    with torch.device("meta"):
        steps = items()
        found = next(steps), torch.empty(0).device.type, steps.send("sent"), steps.throw(KeyError())
    assert found == ("cpu", "meta", "sent", "cpu")


def check_workers_after_openmp_has_started():
    """Stock: the workers hang"""

    def work(row):
        is_patched = torch.cuda.is_available()
        return {"sum": torch.ones(10**6).mul(row["n"]).sum().item(), "pid": os.getpid(), "is_patched": is_patched}

    torch.set_num_threads(2)
    work({"n": 1})
    with workers.patience(120 if IS_PATCHED else 4):
        mapped = ROWS.map(work, num_proc=2)
    assert list(mapped["sum"]) == [1e6, 2e6, 3e6, 4e6] and all(mapped["is_patched"])
    assert os.getpid() not in mapped["pid"] and torch.get_num_threads() == 2
    torch.set_num_threads(1)


def check_whisper():
    """Stock: no stft"""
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
    checks.need("transformers>=5")  # tests/backends has the masks of 4.57
    config = transformers.LlamaConfig(attn_implementation="sdpa")
    padding = torch.arange(7) >= torch.tensor([[0], [2]])
    with limits.no_vmap():
        create = transformers.masking_utils.create_causal_mask
        places = {"cache_position": torch.arange(7)} if "cache_position" in inspect.signature(create).parameters else {}
        mask = create(config, torch.zeros(2, 7, 1), padding, **places, past_key_values=None, or_mask_function=pattern)
        mask = mask.clone()
    return mask, padding


def check_a_custom_mask():
    """Stock: no vmap"""
    is_image = torch.tensor([[0, 1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0]]).bool()
    found, padding = custom_mask(lambda b, h, q, k: is_image[b, q] & is_image[b, k])
    expected = (torch.ones(7, 7).tril().bool() | (is_image[:, :, None] & is_image[:, None])) & padding[:, None]
    assert torch.equal(found, expected[:, None])


def check_a_mask_function_that_does_not_broadcast():
    """Stock: no vmap"""
    try:
        custom_mask(lambda b, h, q, k: (q + k).max() > 8)
    except autopatch.AutopatchError as error:
        assert "compat-data.masks" in str(error)
    else:
        raise AssertionError("it gave a mask")


checks.run(globals())
