"""torch's interface over MindSpore, as MindNLP ships it, on the CPU. The oracle is NumPy."""

from types import SimpleNamespace

import pytest

import autopatch
import workers
from patched import IS_CHILD
from stock import fails_on_stock

if IS_CHILD:  # only the child's environment has these
    import mindtorch

    # isort: split
    import accelerate
    import datasets
    import mindspore
    import numpy as np
    import torch
    import torch.nn.functional as F
    import transformers

    import rotary_cases

pytestmark = pytest.mark.patched(
    environment="adapter", options=["--strict"], env={"AUTOPATCH_DEVICE": "auto"}, stock=True
)


def array(x):
    return x.float().numpy()


@fails_on_stock("AssertionError")
def test_it_is_detected():
    status = autopatch.status()
    assert status["device"] == "mindspore"
    assert not [rule for rule in status["rules"] if rule["id"].startswith("device") and rule["status"] == "applied"]


@fails_on_stock("should be same as")
def test_linear_and_matmul():
    x, weight = torch.randn(4, 4), torch.randn(4, 4).to(torch.bfloat16)
    layer = torch.nn.Linear(4, 4)
    for found, expected, dtype in (
        (torch.matmul(x, weight), array(x) @ array(weight), torch.float32),
        (weight @ x, array(weight) @ array(x), torch.bfloat16),
        (F.linear(x, weight), array(x) @ array(weight).T, torch.bfloat16),
        (layer(weight), array(weight) @ array(layer.weight).T + array(layer.bias), torch.float32),
    ):
        assert found.dtype == dtype
        np.testing.assert_allclose(array(found), expected, rtol=2**-8, atol=1e-6)


@fails_on_stock("Unsupported data type")
def test_masked_scatter():
    x, source = torch.zeros(3).to(torch.bfloat16), torch.tensor([1.0, 2.0]).to(torch.bfloat16)
    mask = torch.tensor([True, False, True])
    assert (
        array(x.masked_scatter(mask, source)).tolist() == array(x.masked_scatter_(mask, source)).tolist() == [1, 0, 2]
    )


@fails_on_stock("needs CANN")
def test_rotary():
    operator = rotary_cases.mindspeed_operator()
    for *arrays, mode, expected in rotary_cases.cases():
        np.testing.assert_allclose(operator(*map(torch.tensor, arrays), mode).asnumpy(), expected, atol=1e-5)
    overridden = next(rule for rule in autopatch.status()["rules"] if rule["id"] == "compat-operators.rotary")
    assert overridden["reason"] == 'overridden by "compat-mindspore.rotary"'


@fails_on_stock("AssertionError")
def test_preprocessing_on_the_cpu():
    before = mindtorch.get_default_device()
    mindtorch._bind.set_default_device("meta")
    try:
        with workers.patience(60):
            rows = datasets.Dataset.from_dict({"n": [1, 2]})
            mapped = rows.map(lambda row: {"device": torch.get_default_device().type}, num_proc=2)
        assert list(mapped["device"]) == ["cpu", "cpu"] and torch.get_default_device().type == "meta"
    finally:
        mindtorch._bind.set_default_device(before)


@fails_on_stock("vmap")
def test_masks():
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    padding = np.arange(5) >= np.array([[0], [2]])
    mask = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](2, torch.arange(5), 5, attention_mask=torch.tensor(padding))
    np.testing.assert_array_equal(mask.numpy()[:, 0], np.tri(5, dtype=bool) & padding[:, None])


@fails_on_stock("hann_window|stft")
def test_whisper():
    extractor, audio = transformers.WhisperFeatureExtractor(chunk_length=1), np.sin(np.arange(16000) / 7, dtype="f4")
    found = extractor(audio, sampling_rate=16000, return_tensors="np").input_features
    np.testing.assert_allclose(found, extractor._np_extract_fbank_features(audio[None], "cpu"), atol=1e-6)


@pytest.mark.patched(alone=True)
@fails_on_stock("The runtime has been initialized")
def test_the_device_is_not_set_again():
    array(torch.ones(2, 2) @ torch.ones(2, 2))  # this starts the runtime
    # Two cards, and MindSpore's own refusal.
    mindtorch.npu = torch.npu = SimpleNamespace(
        device_count=lambda: 2, set_device=lambda _: mindspore.set_device("CPU", 1)
    )
    state = accelerate.PartialState()
    state.distributed_type, state.device, state.local_process_index = accelerate.DistributedType.MULTI_NPU, None, 1
    state.set_device()
    assert (state.device.type, state.device.index) == ("npu", 1)


@pytest.mark.patched(alone=True)
def test_a_table_patches_what_torch_stands_for():
    from autopatch.mindspeed import MindSpeedPatchesManager as table

    table.register_patch("torch.nn.functional.relu", lambda x, inplace=False: "patched")
    table.apply_patches()
    assert F.relu(torch.ones(1)) == torch.nn.ReLU()(torch.ones(1)) == "patched"
