"""Tells in which dtypes torch's own CPU kernels are fast, from the instructions that its libraries may use."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

import torch

# The values of ONEDNN_MAX_CPU_ISA that have AVX-512, but not its bfloat16 instructions.
_AVX512_WITHOUT_BFLOAT16 = ("AVX512_CORE", "AVX512_CORE_VNNI")
_CPU_INFO, _ZEN_5 = Path("/proc/cpuinfo"), 26


def has_fast_products(dtype: torch.dtype) -> bool:
    """Says whether oneDNN, torch's library for products and convolutions, has instructions for this dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # oneDNN also accepts bfloat16 on older AVX-512 processors, where it emulates the instructions.
    is_emulated = _is_x86() and (not torch.cpu._is_avx512_bf16_supported() or _limit() in _AVX512_WITHOUT_BFLOAT16)
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not is_emulated


def has_fast_attention(dtype: torch.dtype) -> bool:
    """Says the same of the flash kernel, which on x86 beats float32 only with AMX, Intel's matrix unit."""
    if not _is_x86():
        return has_fast_products(dtype)
    has_amx = torch.cpu._is_amx_fp16_supported() if dtype is torch.float16 else torch.cpu._is_amx_tile_supported()
    return has_fast_products(dtype) and has_amx and (_limit() in ("", "ALL", "DEFAULT") or "AMX" in _limit())


def is_held_back_by_mkl() -> bool:
    """Says whether oneDNN beats MKL in float32: on AMD's Zen 5 or later, of whose 512-bit units MKL uses half."""
    if not (torch.backends.mkl.is_available() and has_fast_products(torch.bfloat16) and _CPU_INFO.exists()):
        return False
    with _CPU_INFO.open() as file:
        family = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", file.read(512))
    return family is not None and int(family[1]) >= _ZEN_5 and not torch.cpu._is_amx_tile_supported()


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _limit() -> str:
    """Returns the newest instruction set that the user allows oneDNN. torch's tests for single sets ignore it."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
