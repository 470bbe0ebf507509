"""Gives rotary embeddings the positions that this rank's tokens have in the whole sequence."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches.megatron.context_parallel import shard
from autopatch.patches.megatron.context_parallel.shard import Shard
from autopatch.patches.megatron.kernels import readings


def _is_packed(local: Shard) -> bool:
    return local.packed is not None and local.packed.qkv_format == "thd"


def local_packing(local: Shard) -> Any:
    """Returns ``packed_seq_params`` with this rank's tokens as one sequence, so rotary reads its table in order."""
    if not _is_packed(local):
        return local.packed
    whole, length = local.packed.cu_seqlens_q, len(local.layout.split.own)
    cu_seqlens = readings.once(whole, ("as one sequence", length), lambda: whole.new_tensor([0, length]))
    return replace(local.packed, **{f"cu_seqlens_{kind}": cu_seqlens for kind in ("q", "kv", "q_padded", "kv_padded")})


def local_table(table: Any, local: Shard) -> Any:
    """Selects the rotary table's row for each of this rank's tokens.

    A tuple holds the tables of queries and keys, or one table and a scale.
    """
    if isinstance(table, tuple):
        return tuple(local_table(item, local) for item in table)
    if not torch.is_tensor(table):
        return table
    total = local.layout.split.total
    if not _is_packed(local) or len(table) == total:  # Megatron's own test for a table with a row per packed token
        return local.layout.local_part(table)
    padded = local.packed.cu_seqlens_q_padded
    cu_seqlens = (local.packed.cu_seqlens_q if padded is None else padded).to(table.device, torch.long)
    positions = local.layout.local_part(torch.arange(total, device=table.device))
    return table[positions - cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]]


def for_local_tokens(forward: Function, /, length: int, *args: Any, **kwargs: Any) -> Any:
    """Wraps the module that builds latent attention's table, which asks for the length of its own input."""
    if (local := shard.current()) is None:
        return forward(length, *args, **kwargs)
    return local_table(forward(local.layout.split.total if local.packed is None else length, *args, **kwargs), local)
