"""FlexAttention for training, one block of queries at a time. Tensors are [batch, heads, seq, head_dim].

As in torch's compiled kernel, a ``BlockMask`` hides the blocks that it does not list, shows its full blocks whole, and
asks ``mask_mod`` only about the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from autopatch.kernels import attention
from autopatch.kernels.attention import blocks
from autopatch.kernels.attention.options import NOT_CAUSAL, AttentionOptions, unmask_empty_rows

_Mod = Callable[..., Tensor]
_ROWS = 256
_COMPILED_ROWS = 2048  # the compiler unrolls the loop over blocks


class Result(NamedTuple):
    output: Tensor
    lse: Tensor | None = None  # [batch, num_heads, q_len], with a gradient
    max_scores: Tensor | None = None


def attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: _Mod | None, block_mask: Any, scale: float, with_stats: bool
) -> Result:
    """Returns the output, and with ``with_stats`` the softmax's logsumexp and largest score too."""
    key, value = (part.expand(len(query), -1, -1, -1) for part in (key, value))
    is_compiling = torch.compiler.is_compiling()
    if block_mask is None and score_mod is None and not with_stats:
        return Result(attention.attend(query, key, value, AttentionOptions(scale)))
    captured: list[Tensor] = []
    if score_mod is not None and torch.is_grad_enabled() and not is_compiling:
        score_mod, captured = _frozen(score_mod, query)

    results = []
    for rows, columns, hidden in _blocks(query, key, block_mask):
        parts = (query[:, :, rows], key[:, :, columns], value[:, :, columns])
        if score_mod is None and not (with_stats or is_compiling):
            options = AttentionOptions(scale, attn_mask=hidden, shared=dict(NOT_CAUSAL))
            results.append((attention.attend(*parts, options),))
            continue
        # Backward computes the block again. What score_mod reads is passed too, so that a change to it is an error.
        formula = partial(_by_formula, score_mod, scale, rows.start, columns.start, with_stats)
        results.append(checkpoint(formula, *parts, hidden, *captured, use_reentrant=False))
    return Result(*(torch.cat(pieces, 2) for pieces in zip(*results, strict=True)))


class _TensorIndices(TorchFunctionMode):
    """Keeps ``table[index]`` a tensor operation. torch reads a 0-d index as a number, which vmap and tracing lack."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(each, Tensor) for each in indices) and all(
                isinstance(each, (Tensor, int)) for each in indices
            ):
                as_tensors = [
                    each if isinstance(each, Tensor) else table.new_full((), each, dtype=torch.long) for each in indices
                ]
                return torch.ops.aten.index(table, as_tensors)
        return func(*args, **(kwargs or {}))


def _frozen(score_mod: _Mod, query: Tensor) -> tuple[_Mod, list[Tensor]]:
    """Traces ``score_mod``, and returns it with the tensors that it reads.

    Backward must not call the function itself, since its variables, such as a loop's, may have changed by then.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    score = query.new_zeros((), dtype=torch.promote_types(query.dtype, torch.float32))
    indices = [query.new_zeros((), dtype=torch.long) for _ in range(4)]
    with torch.no_grad(), _TensorIndices():
        graph = make_fx(lambda *five: score_mod(*five), _allow_non_fake_inputs=True)(score, *indices)
    return graph, [getattr(graph, node.target) for node in graph.graph.nodes if node.op == "get_attr"]


def _on_grid(mod: _Mod, query: Tensor, num_keys: int, first_row: int, first_column: int, *scores: Tensor) -> Tensor:
    """Calls a function of one (batch, head, query, key) on a whole block. A ``score_mod`` takes ``scores`` first."""
    spans = ((0, query.size(0)), (0, query.size(1)), (first_row, query.size(2)), (first_column, num_keys))
    indices = [torch.arange(start, start + count, device=query.device) for start, count in spans]
    for axis in (3, 2, 1, 0):
        mod = torch.vmap(mod, in_dims=(*[0] * len(scores), *[0 if each == axis else None for each in range(4)]))
    with _TensorIndices():
        return mod(*scores, *indices)


def _blocks(query: Tensor, key: Tensor, block_mask: Any) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Yields each block's rows, the columns that its queries may see, and its mask, in which True hides a key."""
    q_len, kv_len, is_compiling = query.size(2), key.size(2), torch.compiler.is_compiling()
    step = _COMPILED_ROWS if is_compiling else _ROWS if query.device.type == "cpu" else blocks.ACCELERATOR_ROWS
    each_rows = [slice(start, min(start + step, q_len)) for start in range(0, max(q_len, 1), step)]
    if block_mask is None:
        yield from ((rows, slice(0, kv_len), None) for rows in each_rows)
        return
    height, width = block_mask.BLOCK_SIZE
    is_listed = _as_table(block_mask.kv_num_blocks, block_mask.kv_indices, -(-kv_len // width))
    is_full = torch.zeros_like(is_listed)
    if block_mask.full_kv_num_blocks is not None:
        is_full = _as_table(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, is_listed.size(3))
    in_use = None if is_compiling else (is_listed | is_full).flatten(0, 1).any(0).cpu()  # the call's one host sync
    for rows in each_rows:
        columns = slice(0, kv_len)
        if in_use is not None:
            used = in_use[rows.start // height : -(-rows.stop // height)].any(0).nonzero()[:, 0].tolist() or [0]
            columns = slice(used[0] * width, min(kv_len, (used[-1] + 1) * width))
        shown = _on_grid(
            block_mask.mask_mod, query[:, :, rows], columns.stop - columns.start, rows.start, columns.start
        )
        if not is_compiling:  # most masks are the same for every sequence and head
            shown = shown[: 1 if shown.stride(0) == 0 else None, : 1 if shown.stride(1) == 0 else None]
        block_rows = torch.arange(rows.start, rows.stop, device=query.device) // height
        block_columns = torch.arange(columns.start, columns.stop, device=query.device) // width
        listed, full = (table[:, :, block_rows][..., block_columns] for table in (is_listed, is_full))
        yield rows, columns, ~(full | (listed & shown.bool()))


def _as_table(counts: Tensor, indices: Tensor, num_columns: int) -> Tensor:
    """Turns each row's list of blocks into [batch or 1, heads or 1, block rows, block columns] of bool."""
    is_entry = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    places = indices.long().masked_fill(~is_entry, num_columns).clamp(max=num_columns)
    table = F.pad(counts.new_zeros(*counts.shape, num_columns), (0, 1)).scatter(-1, places, 1)[..., :-1].bool()
    return table.reshape(*[1] * (4 - table.dim()), *table.shape)


def _by_formula(
    score_mod: _Mod | None,
    scale: float,
    first_row: int,
    first_column: int,
    with_stats: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Tensor | None,
    *_captured: Tensor,
) -> tuple[Tensor, ...]:
    precise = torch.promote_types(query.dtype, torch.float32)
    scores = blocks.scores_of(query.to(precise), key.to(precise), AttentionOptions(scale))
    if score_mod is not None:
        scores = _on_grid(score_mod, query, key.size(2), first_row, first_column, scores).to(precise)
    # A score_mod may hide a key too, with -inf.
    hidden, is_blank = unmask_empty_rows(scores.isneginf() if hidden is None else hidden | scores.isneginf())
    scores = scores.masked_fill(hidden, -torch.inf).masked_fill(is_blank, 0)
    weights = scores.softmax(-1).to(value.dtype).reshape(*key.shape[:2], -1, key.size(2))  # folds each GQA group
    output = (weights @ value).view(*query.shape[:3], -1).masked_fill(is_blank, 0)
    if not with_stats:
        return (output,)
    stats = (scores.logsumexp(-1), scores.detach().amax(-1))
    return output, *(each.masked_fill(is_blank[..., 0], -torch.inf) for each in stats)
