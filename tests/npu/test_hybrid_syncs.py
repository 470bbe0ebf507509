"""Splitting the mixers of a hybrid model adds no host sync."""

import pytest

import autopatch
import fake_cann
from beside_stock import FUSED, reported
from sweeps import tiny

pytestmark = [pytest.mark.needs("transformers>=5.27"), pytest.mark.patched(ranks=2, options=["--cp=2"])]


def syncs_for_each_layer(name, **fields):
    """Counts the second step, as the first has the dry runs."""
    syncs = []
    for layers in (1, 2):
        kinds = {"layer_types": ["linear_attention"] * layers} if name == "qwen3_next" else {}
        model = tiny.model(name, num_hidden_layers=layers, use_cache=False, **kinds, **fields).npu()
        for _ in range(2):
            with fake_cann.counting() as counts:
                tiny.loss_of(model, tiny.batch("left", tokens=16)).backward()
        syncs.append(counts.syncs)
    return syncs[1] - syncs[0]


@pytest.mark.slow
def test_a_split_layer_has_no_more_syncs_than_a_whole_one(fake_npu):
    models = {"qwen3_next": {"num_experts": 0}, "mamba2": {}}
    with reported("split", FUSED):
        split = [syncs_for_each_layer(name, **fields) for name, fields in models.items()]
    autopatch.deactivate()
    assert split == [syncs_for_each_layer(name, **fields) for name, fields in models.items()]
