"""The rotary and SwiGLU kernels under Megatron's names, beside Megatron's own functions on the CPU."""

from itertools import product

import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import mlp

import autopatch


def compare(patched, target, *inputs, **options):
    results = []
    for function, device in ((patched, "cuda"), (autopatch.original(target), "cpu")):
        first, *others = (None if part is None else part.detach().to(device) for part in inputs)
        output = function(first.requires_grad_(), *others, **options)
        assert output.is_contiguous()
        results.append([output.cpu(), torch.autograd.grad(output.sin().sum(), first)[0].cpu()])
    torch.testing.assert_close(*results)


torch.manual_seed(0)
for interleaved, latent, width, batch in product((False, True), (False, True), (8, 16), (1, 2)):
    compare(
        rope_utils._apply_rotary_pos_emb_bshd, f"{rope_utils.__name__}._apply_rotary_pos_emb_bshd",
        torch.randn(5, 2, 3, 16), torch.randn(5, batch, 1, width),
        rotary_interleaved=interleaved, multi_latent_attention=latent, mscale=0.7,
    )  # fmt: skip
for bias in (None, torch.randn(12)):
    compare(
        mlp.bias_swiglu_impl, "megatron.core.fusions.fused_bias_swiglu.bias_swiglu_impl", torch.randn(5, 2, 12), bias
    )
