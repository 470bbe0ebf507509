"""The ranks of a group choose one method of attention, even if only some of them are under a torch function mode."""

from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from stock import gradients, tiny_model, token_ids
from sweeps.common import FUSED, outcomes

pytestmark = [
    pytest.mark.needs("transformers>=4.57"),
    pytest.mark.patched(ranks=2, options=["--cp=2", "--set=cp_ring=2"]),
    pytest.mark.slow,
]


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_a_mode_on_one_rank_makes_the_call_run_whole():
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    model, ids, results = tiny_model(), token_ids(), []
    for ranks, reason in (((), FUSED), ((0,), "a torch function mode is active on only some ranks"), ((0, 1), FUSED)):
        before = outcomes()
        with Passing() if dist.get_rank() in ranks else nullcontext():
            loss = model(input_ids=ids, labels=ids).loss
        results.append(gradients(model, loss))
        assert {found for rule, found in outcomes() - before if rule == "split"} == {reason}
    assert_close(results[1:], results[:1] * 2)
