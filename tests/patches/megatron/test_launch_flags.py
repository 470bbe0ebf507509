"""What Megatron-LM's functional configurations need of megatron-core, beyond its models."""

import importlib.util
import json
import re
from datetime import timedelta

import pytest
import torch

from autopatch import AutopatchError
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron_cases import models

pytestmark = pytest.mark.patched(ranks=2, library="megatron")


def test_cp_comm_type_says_once_what_runs_and_changes_no_number(capsys):
    models.start(context_parallel_size=2)
    tokens = models.own_tokens({"tokens": models.tokens(2, 16)})["tokens"]
    said, logits = [], []
    for method in (None, "a2a", "p2p", "a2a+p2p", "all_gather"):
        models.seed(1)
        model = models.make_model(num_layers=2, context_parallel_size=2, cp_comm_type=method)
        logits.append(model(tokens, models.positions(tokens), None))
        said.append(re.findall("attention runs by (.*)[.]", capsys.readouterr().err))
        torch.testing.assert_close(logits[-1], logits[0])
    assert said == (
        [[]] * 5 if torch.distributed.get_rank() else [["Ulysses on 2 ranks"], [], ["a ring of 2 ranks"], [], []]
    )
    with pytest.raises(AutopatchError, match=r"cp_comm_type='ring' is unknown. Choose from a2a, p2p"):
        models.make_model(context_parallel_size=2, cp_comm_type="ring")


@pytest.mark.needs("megatron-core>=0.16")
def test_a_hugging_face_tokenizer_has_t5s_sentinels_and_a_fixed_order(tmp_path):
    from megatron.core.tokenizers.text.libraries.huggingface_tokenizer import HuggingFaceTokenizer

    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    tokenizer = HuggingFaceTokenizer(str(tmp_path), additional_special_tokens=["<extra_id_0>", "<extra_id_1>"])
    assert tokenizer.additional_special_tokens_ids == [6, 7]
    assert list(tokenizer.inv_vocab) == list(range(8)) and tokenizer.inv_vocab[5] == "word"
    assert HuggingFaceTokenizer(str(tmp_path)).additional_special_tokens_ids == []


def test_muons_package_imports_without_triton(tmp_path, monkeypatch):
    (package := tmp_path / "emerging_optimizers").mkdir()
    files = {
        "__init__": "",
        "triton_kernels": "import triton",
        "muon": "from emerging_optimizers import triton_kernels",
    }
    for name, text in files.items():
        (package / f"{name}.py").write_text(text)
    # As in Megatron, the import is a library's probe, which does not get the stand-in for Triton.
    (tmp_path / "prober.py").write_text(
        "try:\n from emerging_optimizers import muon\nexcept ImportError:\n muon = None"
    )
    monkeypatch.syspath_prepend(tmp_path)
    if importlib.util.find_spec("triton"):
        pytest.skip("Triton is installed")
    assert importlib.import_module("prober").muon.triton_kernels.HAS_TRITON_340 is False


def test_a_send_goes_out_though_its_handle_is_dropped():
    """An interleaved pipeline drops its last one when it evaluates with --overlap-p2p-communication-warmup-flush."""
    models.start()
    dist, sent, received = torch.distributed, torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
    if dist.get_rank() == 0:
        dist.isend(sent + 1, 1)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.irecv(received, 0).wait(timedelta(seconds=20))
        assert torch.equal(received, sent + 1)
        dist.recv(received, 0)
    else:
        work = dist.isend(sent, 1)
        assert work.wait() and work.wait(timedelta(seconds=20)) and work.is_completed()
