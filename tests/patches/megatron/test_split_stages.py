"""Under --cp, only shards pass between pipeline stages. The oracle is Megatron's own schedule around its own blocks."""

import os
from contextlib import contextmanager

import pytest
import torch

from megatron_cases.layout_table import FULL_RECOMPUTE, INTERLEAVED, MODELS, PP
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.pipeline_parallel import get_forward_backward_func, p2p_communication
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    from autopatch.parallel import shelf
    from autopatch.patches.megatron.context_parallel import groups, stages
    from megatron_cases import models, unsplit

pytestmark = [
    pytest.mark.patched(ranks=4, options=["--cp=2"], library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
]
RANK, ROWS, HIDDEN = int(os.environ.get("RANK", 0)), 2, 32
DENSE = {**MODELS["dense"], "num_layers": 2}
VARYING = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}


@pytest.fixture(autouse=True)
def as_if_nothing_was_read():
    if IS_CHILD:
        stages._reads = stages._Reads()


@contextmanager
def bytes_sent():
    """Yields a list that gets the size of each activation and gradient that this rank sends to another stage."""
    sizes = []

    def counted(send):
        def count(**given):
            sent = (given["tensor_send_prev"], given["tensor_send_next"])
            sizes.extend(tensor.nbytes for tensor in sent if tensor is not None)
            return send(**given)

        return count

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_batched_p2p_ops", "_p2p_ops"):
            patch.setattr(p2p_communication, name, counted(getattr(p2p_communication, name)))
        yield sizes


def run(chunks, lengths, is_split=True, read=lambda output: output, forward_only=False):
    def forward_step(lengths, model):
        tokens = models.tokens(ROWS, length := next(lengths))
        output = model(tokens, models.positions(tokens), None, labels=models.tokens(ROWS, length, 1))
        return read(output), lambda losses: ((losses * unsplit.noise(*losses.shape)).sum(), losses.detach())

    schedule = get_forward_backward_func()
    MTPLossLoggingHelper.tracker.clear()
    with bytes_sent() as sent:
        losses = (schedule if is_split else unsplit.stock(schedule))(
            forward_step_func=forward_step, data_iterator=[iter(lengths) for _ in chunks], model=list(chunks),
            num_microbatches=len(lengths), seq_length=lengths[0], micro_batch_size=ROWS, forward_only=forward_only,
        )  # fmt: skip
    return (losses, [] if forward_only else unsplit.gradients(chunks)), sent


def twins(description, wrap=lambda model: model):
    config = models.make_config(**description)
    count = config.virtual_pipeline_model_parallel_size
    numbers = range(count) if count else [None]
    return unsplit.twins(
        lambda: torch.nn.ModuleList(wrap(models.make_model(config, n, **description)) for n in numbers)
    )


def compare(description, lengths, wrap=lambda model: model, **how):
    split, whole = twins(description, wrap)
    (found, sent), (expected, sent_whole) = run(split, lengths, **how), run(whole, lengths, False, **how)
    unsplit.assert_close(found, expected)
    token = ROWS * HIDDEN * 4
    shards = [len(range(RANK % 2, size // token, 2)) * token if size > token else size for size in sent_whole]
    assert sent == shards and set(sent_whole) <= {length * token for length in lengths}
    assert sent or how.get("forward_only")


def test_the_plain_schedule():
    models.start(**PP)
    compare({**DENSE, **PP}, [13] * 3)
    compare({**DENSE, **PP}, [13] * 2, forward_only=True)
    compare({**DENSE, **PP, "mtp_num_layers": 1, "deallocate_pipeline_outputs": True}, [8] * 2)
    compare({**DENSE, **PP, **VARYING, **FULL_RECOMPUTE, "deallocate_pipeline_outputs": True}, [7, 1, 2, 12, 5])


def test_no_stage_allocates_a_whole_hidden_state():
    models.start(**PP)
    split, whole = twins({**PP, "num_layers": 2, "ffn_hidden_size": HIDDEN, "kv_channels": 2})
    with unsplit.Largest() as found:
        run(split, [255] * 2)
    with unsplit.Largest() as expected:
        run(whole, [255] * 2, False)
    assert found.elements < 0.6 * 255 * ROWS * HIDDEN <= 0.6 * expected.elements, found.operator


@pytest.mark.slow
def test_the_script_may_read_what_passes():
    models.start(**PP)

    class Smoothed(MegatronModule):
        def __init__(self, model):
            super().__init__(model.config)
            self.inner, self.model_type = model, model.model_type

        def set_input_tensor(self, given):
            (self.given,) = given
            if RANK % 2 and self.given is not None:
                self.given.sum().item()

        def forward(self, *args, **kwargs):
            if self.given is not None:
                self.inner.set_input_tensor(self.given + self.given.roll(1, 0))
            return self.inner(*args, **kwargs).flip(0)

    compare({**DENSE, **PP}, [13] * 2, Smoothed)
    compare({**DENSE, **PP}, [13] * 2, read=lambda output: output - output.mean(0) / 2)
    compare({**DENSE, **PP}, [13] * 2, read=lambda output: (output.sum().item(), output * 2)[1])

    def hooked(model):
        if RANK == 0:
            model.register_forward_hook(lambda _model, _inputs, output: output.sum().item() and None)
        return model

    compare({**DENSE, **PP}, [13] * 2, hooked)


@pytest.mark.slow
def test_the_interleaved_schedule():
    models.start(**INTERLEAVED)
    deep = {**DENSE, **INTERLEAVED, "num_layers": 4}
    compare(deep, [13] * 4)
    compare({**deep, "overlap_p2p_comm": True, "batch_p2p_comm": False, "deallocate_pipeline_outputs": True}, [9] * 4)
    compare({**deep, **VARYING}, [7, 1, 12, 5])


@pytest.mark.slow
@pytest.mark.parametrize("when", ["at once", "after the step"])
def test_one_rank_alone_may_read_a_stages_output(when):
    models.start(**PP)
    seen = []

    def read(output):
        if RANK % 2:
            seen.append(output.detach() + 0 if when == "at once" else output.detach())
        return output

    compare({**DENSE, **PP}, [13] * 3, read=read)
    assert len(seen) == 6 * (RANK % 2)
    for found, expected in zip(seen[:3], seen[3:], strict=True):
        torch.testing.assert_close(found + 0, expected)


def test_the_shards_of_earlier_micro_batches_are_freed():
    models.start(**PP)
    run(twins({**DENSE, **PP})[0], [13] * 6)
    assert 1 <= len(shelf.of(groups.current().prepared_to_meet)._items) <= 2
