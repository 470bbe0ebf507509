"""The choice of kernels follows the instructions that oneDNN may use, which a variable can limit."""

import platform

import pytest
import torch

from autopatch.kernels import processor


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("variable", ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"])
def test_emulated_bfloat16_is_not_fast(variable, monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    torch.ops.mkldnn._is_mkldnn_bf16_supported()  # oneDNN reads the variable once, which must not be in this test
    monkeypatch.setenv(variable, "avx512_core")
    assert not processor.has_fast_products(torch.bfloat16)
    assert not processor.has_fast_attention(torch.bfloat16)
    assert not processor.is_held_back_by_mkl()
