"""A ring in Megatron on torch_npu gives one rank's numbers, runs on the fused operators, and makes no host sync."""

import pytest
from torch.testing import assert_close

import fake_cann
import rings
from megatron_cases import layout_table as table

DENSE = {**table.MODELS["dense"], "num_layers": 2}
# name: (model, batch)
CASES = {
    "square mask": (DENSE, "square"),
    "padded and recomputed": ({**DENSE, **table.FULL_RECOMPUTE}, "padded"),
    "packed": (DENSE, "packed"),
    "latent": ({**table.MODELS["mla"], "num_layers": 2}, "square"),
    "softmax offsets": ({**DENSE, **table.OFFSETS}, "square"),
}

pytestmark = [pytest.mark.patched(library="megatron"), rings.EACH]


@pytest.fixture
def steps(fake_npu):
    from megatron_cases import counted_steps

    return counted_steps


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_one_ranks(steps, method, case):
    before = rings.calls_by(method)
    with fake_cann.counting() as counts:  # stock's attention calls no fused operator
        found, expected = steps.beside_stock(*CASES[case])
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert rings.calls_by(method) - before >= 2
    rings.assert_fused(counts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["square", "padded", "packed"])
def test_it_syncs_no_more_than_ulysses(steps, monkeypatch, method, kind):
    before = rings.calls_by(method)
    by_ring = steps.count_step({**DENSE, **table.DROPOUT}, kind, length=32)
    monkeypatch.setattr("autopatch.patches.cp_group.ring_size", lambda *args: 1)
    by_ulysses = steps.count_step({**DENSE, **table.DROPOUT, "num_layers": 1}, kind)
    assert rings.calls_by(method) - before == 4 and 0 < by_ring.syncs <= by_ulysses.syncs
