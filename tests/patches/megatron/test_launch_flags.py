"""What Megatron-LM's functional configurations need of megatron-core, beyond its models."""

import json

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
    said, logits = {}, []
    for method in (None, "a2a", "p2p", "a2a+p2p", "all_gather"):
        for _ in range(2):
            models.seed(1)
            model = models.make_model(num_layers=2, context_parallel_size=2, cp_comm_type=method)
        said[method] = capsys.readouterr().err.count(f"runs as a2a (Ulysses), where cp_comm_type asks for {method}.")
        logits.append(model(tokens, models.positions(tokens), None))
    once = int(torch.distributed.get_rank() == 0)
    assert said == {None: 0, "a2a": 0, "p2p": once, "a2a+p2p": once, "all_gather": once}
    assert all(torch.equal(other, logits[0]) for other in logits[1:])
    with pytest.raises(AutopatchError, match=r"cp_comm_type='ring' is unknown. Choose from a2a, p2p"):
        models.make_model(context_parallel_size=2, cp_comm_type="ring")


@pytest.mark.needs("megatron-core>=0.16")
def test_a_hugging_face_tokenizer_has_t5s_sentinels(tmp_path):
    from megatron.core.tokenizers.text.libraries.huggingface_tokenizer import HuggingFaceTokenizer

    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    tokenizer = HuggingFaceTokenizer(str(tmp_path), additional_special_tokens=["<extra_id_0>", "<extra_id_1>"])
    assert tokenizer.additional_special_tokens_ids == [6, 7]
    assert HuggingFaceTokenizer(str(tmp_path)).additional_special_tokens_ids == []
