"""The ring, Ulysses and the recurrent layers, under --cp and under the script's own context_parallel_size."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist

import autopatch
from megatron_cases.layout_table import FULL_RECOMPUTE, MODELS, SP, TE
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.process_groups_config import ProcessGroupCollection

    from megatron_cases import documents, models, twins, unsplit

pytestmark = [
    pytest.mark.patched(ranks=2, options=["--cp=2"], library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
]


def on(ranks, *options):
    marks = [pytest.mark.slow, pytest.mark.patched(ranks=ranks, options=(f"--cp={ranks}", *options))]
    return pytest.param(ranks, id=f"{ranks} ranks", marks=marks)


on_two_to_four = pytest.mark.parametrize("ranks", [pytest.param(2, id="2 ranks"), on(3), on(4)])
on_both_forms = pytest.mark.parametrize("is_own", [False, True], ids=["--cp", "own size"])
RANKS = int(os.environ.get("WORLD_SIZE", 1))
OWN = {"context_parallel_size": RANKS}
DENSE, MLA = ({**MODELS[name], "num_layers": 2} for name in ("dense", "mla"))
ODD_HEADS = {**DENSE, "num_attention_heads": 9, "num_query_groups": 3, "kv_channels": 4, "softmax_type": "learnable"}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 48}  # which twice the ranks must divide
PAIRS = {"cp_comm_type": "a2a+p2p", "hierarchical_context_parallel_sizes": [2, 2]}


@pytest.fixture
def rings(monkeypatch):
    """Has the size of each ring that has really run."""
    from autopatch.parallel.ring.passing import Ring

    sizes, attend = [], Ring.attend
    monkeypatch.setattr(Ring, "attend", lambda self, *args: (sizes.append(len(self.ranks)), attend(self, *args))[1])
    return sizes


def request(kind, is_own, heads=4):
    """Returns a model's arguments, and the lengths that are cut one by one."""
    unit = 2 * RANKS
    if kind == "packed":
        lengths, padded = ([5, 2 * unit, 1], [2 * unit, 2 * unit, unit]) if is_own else ([5, 1, 8], [6, 1, 10])
        return {**twins.batch(1, sum(padded)), "packed_seq_params": twins.packing(lengths, padded)}, padded
    length = 3 * unit if is_own else 13
    arguments = twins.batch(2, length)
    if kind == "padding":
        arguments["attention_mask"] = mask = torch.zeros(2, 1, 1, length, dtype=torch.bool, device="cuda")
        mask[0, ..., :3] = mask[1, ..., -5:] = True
    elif kind == "square":
        arguments["attention_mask"] = mask = unsplit.noise(2, 1, length, length) > 0.5
        mask[1, 0, -2] = True  # a query that sees no key
    elif kind == "bias":
        arguments["attention_bias"] = unsplit.noise(1, heads, length, length).requires_grad_()
    elif kind == "documents":
        arguments["attention_mask"] = documents.mask_of(documents.with_ends(arguments["input_ids"]))
    return arguments, None


def compare(description, kind, is_own, make=None):
    make = make or (lambda description, groups=None: models.make_model(groups=groups, **description))
    arguments, lengths = request(kind, is_own, description.get("num_attention_heads", 4))
    if not is_own:
        return twins.compare(partial(make, description), arguments)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.cp = groups.tp_cp = groups.tp  # one rank
    return twins.compare_own_size(make(description, groups), make({**description, **OWN}), arguments, lengths)


CASES = [
    (DENSE, "plain"), (DENSE, "padding"), (DENSE, "square"), ({**DENSE, **TE}, "square"), (ODD_HEADS, "bias"),
    ({**DENSE, "window_size": (2, 0), "softmax_type": "off-by-one"}, "plain"), (DENSE, "documents"), (DENSE, "packed"),
    ({**DENSE, "window_size": (11, 1)}, "padding"), ({**MLA, **YARN}, "padding"), (MLA, "packed"),
]  # fmt: skip


@pytest.mark.slow(is_own="True")
@on_both_forms
@on_two_to_four
def test_the_ring(ranks, is_own, rings):
    models.start(**OWN if is_own else {})
    for method, size in [({"cp_comm_type": "p2p"}, ranks), *[(PAIRS, 2)] * (ranks == 4)]:
        for description, kind in CASES:
            rings.clear()
            compare({**description, **method}, kind, is_own)
            assert rings == [size] * 2


@pytest.mark.slow
@on_both_forms
def test_on_the_npu(npu, is_own, rings):
    models.start(**OWN if is_own else {})
    for description, kind in (CASES[1], CASES[5], CASES[-1]):
        compare({**description, "cp_comm_type": "p2p"}, kind, is_own)
    assert rings == [2] * 6
    compare(documents.DELTA_NET, "documents", is_own, documents.make_model)


@pytest.mark.slow(is_own="False")
@on_both_forms
def test_what_chooses_the_method(is_own, rings):
    models.start(**OWN if is_own else {})
    for description, sizes in [
        ({}, []),
        ({"num_attention_heads": 1, "num_query_groups": 1}, [2, 2]),
        ({**ODD_HEADS, "cp_comm_type": "a2a"}, []),
        ({"cp_comm_type": "all_gather", **FULL_RECOMPUTE}, [2] * 4),
        ({**PAIRS, "hierarchical_context_parallel_sizes": [2, 1]}, []),
    ]:
        rings.clear()
        compare({**DENSE, **description}, "plain", is_own)
        assert rings == sizes
    for methods in (["a2a", "p2p", "p2p"], ["a2a", "a2a", "p2p"], ["p2p", "a2a", "a2a"]):
        rings.clear()
        compare({**DENSE, "num_layers": 3, "cp_comm_type": methods}, "plain", is_own)
        assert rings == [2] * methods.count("p2p")
    for description, message in [
        ({"cp_comm_type": "ring"}, "cp_comm_type='ring' is unknown"),
        ({"cp_comm_type": ["a2a"]}, "cp_comm_type.*(has 1 entries|should equal)"),
        ({**PAIRS, "hierarchical_context_parallel_sizes": [3, 1]}, r"size, 2, and it is \[3, 1\]"),
    ]:
        with pytest.raises((autopatch.AutopatchError, AssertionError), match=message):
            compare({**DENSE, **description}, "plain", is_own)


@on_both_forms
@pytest.mark.parametrize("ranks", [on(4, "--set=cp_ring=2")])
def test_the_setting_wins(ranks, is_own, rings):
    models.start(**OWN if is_own else {})
    compare({**DENSE, "cp_comm_type": ["a2a", "p2p"]}, "plain", is_own)
    assert rings == [2, 2]


@pytest.mark.slow
@on_both_forms
def test_the_ring_repeats_its_dropout_in_recomputation(is_own, rings):
    models.start(**OWN if is_own else {})
    results = []
    for extra in ({"attention_dropout": 0.0}, {}, FULL_RECOMPUTE):
        models.seed(2)
        description = {**DENSE, **(OWN if is_own else {}), "cp_comm_type": "p2p", "attention_dropout": 0.3, **extra}
        results.append(twins.step(models.make_model(**description), **twins.batch(2, 8)))
    assert rings and not torch.allclose(results[0]["losses"], results[1]["losses"], atol=1e-3)
    twins.same(*results[1:])


@pytest.fixture
def recurrences(monkeypatch):
    """Has the tokens and the heads that each call of a recurrence's kernel got."""
    from autopatch.kernels import recurrent

    shapes = []

    def noting(kernel, x, *args, **kwargs):
        shapes.append(tuple(x.shape[1:3]))
        return kernel(x, *args, **kwargs)

    for name in ("gated_delta_rule", "selective_scan"):
        monkeypatch.setattr(recurrent, name, partial(noting, getattr(recurrent, name)))
    return shapes


@pytest.mark.parametrize(("name", "is_own"), [("DELTA_NET", False), ("DELTA_NET", True), ("MAMBA", False)])
@pytest.mark.slow(is_own="True")
@on_two_to_four
def test_recurrent_layers_are_split_by_heads(ranks, name, is_own, recurrences):
    models.start(**OWN if is_own else {})
    other = FULL_RECOMPUTE if name == "DELTA_NET" else {"use_mamba_mem_eff_path": False, "mamba_num_groups": 1}
    for extra, kind in [({}, "padding"), ({}, "packed"), ({}, "documents"), (other, "documents")]:
        recurrences.clear()
        compare({**getattr(documents, name), **extra}, kind, is_own, documents.make_model)
        (tokens, heads), (all_tokens, all_heads) = recurrences[0], recurrences[-1]
        assert (tokens, heads) == (all_tokens, len(range(dist.get_rank(), all_heads, ranks)))


@torch.no_grad()
def test_the_delta_net_takes_packed_sequences():
    models.start()
    tokens, packed = models.tokens(1, 12), twins.packing([7, 5], [7, 5])
    whole, split = twins.under_cp(partial(documents.make_model, documents.DELTA_NET))
    expected = torch.cat([whole(piece, None, None) for piece in tokens.split([7, 5], 1)], 1)
    twins.close(split(tokens, None, None, packed_seq_params=packed), expected)


@pytest.mark.slow
def test_the_delta_net_runs_whole_on_megatrons_own_formula():
    models.start()
    description = {**documents.DELTA_NET, "deterministic_mode": True}
    compare(description, "plain", False, documents.make_model)
    (entry,) = [entry for entry in autopatch.status()["whole"] if entry["model"] == "decoder"]
    assert [part["part"] for part in entry["parts"]] == ["GatedDeltaNet"]
    models.start(**OWN)
    with pytest.raises(autopatch.AutopatchError, match="cannot split the gated delta net"):
        documents.make_model({**description, **OWN})


@pytest.mark.slow
@pytest.mark.patched(ranks=4)
def test_with_sequence_parallelism(rings):
    models.start(**SP)
    for description, make in [(documents.DELTA_NET, documents.make_model), (documents.MAMBA, documents.make_model)]:
        arguments = twins.batch(2, 14)
        arguments["attention_mask"] = documents.mask_of(documents.with_ends(arguments["input_ids"]))
        twins.compare(partial(make, {**description, **SP, "cp_comm_type": "p2p"}), arguments)
    assert rings == [2, 2]
