"""Under --cp, torch.compile of Megatron's layers, block or model runs graphs on shards and keeps the numbers."""

import pytest
import torch

from autopatch.parallel.split import Split
from megatron_cases.layout_table import EXPERTS, FULL_RECOMPUTE, MODELS
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from torch._dynamo.backends.debugging import aot_eager

    from megatron_cases import models, unsplit

pytestmark = [
    pytest.mark.patched(ranks=2, options=["--cp=2"], library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
    pytest.mark.slow,
]
DENSE = {**MODELS["dense"], "num_layers": 2}


def layers_in_place(model, backend):
    for layer in model.decoder.layers:
        layer.compile(backend=backend)
    return model


def layers_wrapped(model, backend):
    for index, layer in enumerate(model.decoder.layers):
        model.decoder.layers[index] = torch.compile(layer, backend=backend)
    return model


def forwards(model, backend):
    for layer in model.decoder.layers:
        layer.forward = torch.compile(layer.forward, backend=backend)
    return model


def checkpointed(model, backend):
    for layer in model.decoder.layers:
        layer.mlp = torch.compile(layer.mlp, backend=backend)
    model.decoder.layers[1] = Checkpointed(model.decoder.layers[1])
    model.decoder.layers[1].compile(backend=backend)
    return model


class Checkpointed(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, **given):
        return torch.utils.checkpoint.checkpoint(self.layer, use_reentrant=False, **given)


def block(model, backend):
    model.decoder.compile(backend=backend)
    return model


def everything(model, backend):
    return torch.compile(model, backend=backend)


def step(model, length):
    tokens = models.tokens(3, length)
    model.zero_grad()
    losses = model(tokens, models.positions(tokens), None, labels=models.tokens(3, length, 1))
    (losses * unsplit.noise(3, length)).sum().backward()
    return losses.detach(), unsplit.gradients(model)


@pytest.mark.parametrize(
    ("compiled", "changes"),
    [
        *((compiled, {}) for compiled in (layers_in_place, layers_wrapped, forwards, checkpointed, block, everything)),
        (layers_in_place, {**EXPERTS, **FULL_RECOMPUTE}),
    ],
)
def test_graphs_run_on_shards(compiled, changes, monkeypatch):
    models.start()
    torch._dynamo.reset()
    lengths = []

    def backend(graph, inputs):
        run = aot_eager(graph, inputs)

        def counted(*tensors):
            lengths.extend(len(x) for x in tensors if torch.is_tensor(x) and x.shape[1:] == (3, 32))
            return run(*tensors)

        return counted

    split, whole = unsplit.twins(lambda: models.make_model(**DENSE, **changes))
    split = compiled(split, backend)
    expected = step(whole, 14)
    with unsplit.counting("ends") as counts:
        unsplit.assert_close(step(split, 14), expected)
    lengths.clear()
    gathered, gather = [], Split.gathered
    monkeypatch.setattr(Split, "gathered", lambda *args: (gathered.append(args[1].dim()), gather(*args))[1])
    unsplit.assert_close(step(split, 14), expected)
    # Only a router's logits, and the input of the script's own layer, are gathered.
    assert (3 in gathered) == ("num_moe_experts" in changes or compiled is checkpointed)
    assert counts == {"": 1} and lengths.count(7) >= 4 and (14 not in lengths or compiled is checkpointed), (
        lengths,
        counts,
    )
