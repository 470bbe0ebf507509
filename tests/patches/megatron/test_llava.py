"""LLaVAModel with sequence or context parallelism gives the loss and gradients of the unsplit model."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

pytestmark = [pytest.mark.needs("megatron-core>=0.16,<0.17"), pytest.mark.patched(ranks=2, library="megatron")]
BATCH, IMAGE_TOKENS, TEXT = 2, 4, 10  # 13 tokens in all, which every split must pad


def loss_and_gradient(**layout):
    from megatron.core.models.multimodal import context_parallel, llava_spec
    from megatron.core.models.multimodal.llava_model import DEFAULT_IMAGE_TOKEN_INDEX, LLaVAModel
    from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_transformer_engine_spec

    from megatron_cases import models

    models.start(**layout)
    tp, cp = layout.get("tensor_model_parallel_size", 1), layout.get("context_parallel_size", 1)
    shared = {"num_layers": 1, "use_cpu_initialization": True}
    vision = models.make_config(**shared, tensor_model_parallel_size=tp)
    vision.vision_model_type = "clip"
    spec = llava_spec.decoder_model_with_transformer_engine_default_spec()
    model = LLaVAModel(
        models.make_config(**shared, **layout), spec, models.VOCABULARY, 64, vision,
        get_vit_layer_with_transformer_engine_spec(), True, vision, spec.submodules.mlp.submodules,
        language_position_embedding_type="rope", img_h=8, img_w=8, patch_dim=4,
    ).cuda()  # fmt: skip

    images = torch.randn(BATCH, 3, 8, 8, generator=torch.Generator().manual_seed(0)).cuda()
    labels = models.tokens(BATCH, TEXT)
    tokens = labels.index_fill(1, torch.tensor([0]).cuda(), DEFAULT_IMAGE_TOKEN_INDEX)
    batch, packed = [tokens, models.positions(tokens), labels, torch.ones_like(labels).float()], None
    if layout:  # as pretrain_vlm.py prepares a batch
        padding = context_parallel.get_padding(TEXT + IMAGE_TOKENS - 1, cp, tp, tp > 1)
        batch = [torch.nn.functional.pad(part, (0, padding)) for part in batch]
        packed = context_parallel.get_packed_seq_params(batch[0], IMAGE_TOKENS - 1, padding, cp)
        batch = [part.view(1, -1) if packed.qkv_format == "thd" else part for part in batch]
    losses, counted = model(images, *batch[:2], None, *batch[2:], packed_seq_params=packed)
    loss = (losses * counted).sum()
    loss.backward()
    results = [loss.detach(), model.vision_model.conv1.weight.grad]
    for result in results * (cp > 1):
        dist.all_reduce(result)
    return results


@pytest.mark.parametrize(
    "layout",
    [{"tensor_model_parallel_size": 2, "sequence_parallel": True}, {"context_parallel_size": 2}],
    ids=["sp", "cp"],
)
def test_a_split_language_model(layout):
    assert_close(loss_and_gradient(**layout), loss_and_gradient(), rtol=1e-4, atol=1e-4)
