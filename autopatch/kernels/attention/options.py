"""The arguments of an attention call other than query, key and value, and the arithmetic of its sliding window.

"Rows" and "columns" are those of the [q_len, kv_len] score matrix: queries and keys.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_Result = TypeVar("_Result")
# Initial contents for ``AttentionOptions.shared`` that skip the host sync which tests whether the mask is causal.
NOT_CAUSAL: dict[Hashable, Any] = {"causality": (False, True)}
_ROWS_COMPARED = 512


@dataclass(frozen=True)
class AttentionOptions:
    """Holds the scale, window, mask, bias, sinks and dropout of an attention call.

    ``left`` and ``right`` bound a sliding window. It is aligned bottom-right, the last query with the last key, as a KV
    cache needs.
    """

    scale: float
    left: int | None = None  # how many earlier keys a query sees; None is all of them
    right: int | None = None  # how many later ones; 0 is causal
    attn_mask: Tensor | None = None  # True hides a key; 4-D, broadcasts to [batch, num_heads, q_len, kv_len]
    bias: Tensor | None = None  # added to the scaled scores; shaped like ``attn_mask``
    sinks: Tensor | None = None  # [num_heads]: an extra softmax logit per head, with no value vector
    dropout: float = 0.0
    # A cache for calls with the same window, mask and shapes. Only the first of them then inspects the mask (a host
    # sync) and converts it for the operator.
    shared: dict[Hashable, Any] | None = None
    softcap: float = 0.0  # above 0, the scaled scores become softcap * tanh(scores / softcap), before any bias
    alibi_slopes: Tensor | None = None  # [batch or 1, num_heads]: each key's distance times this is subtracted
    shift: int = 0  # in a block of the scores, how far the last query's own key lies before the block's last key

    @property
    def changes_scores(self) -> bool:
        """Says whether there is soft-capping or ALiBi, which no fused operator of ours has."""
        return self.softcap > 0 or self.alibi_slopes is not None

    @property
    def has_window(self) -> bool:
        return self.left is not None or self.right is not None

    def check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Raises ValueError for arguments that do not fit together. Slicing into blocks could hide such a fault."""
        if query.size(1) % key.size(1) or key.shape[:3] != value.shape[:3] or query.size(0) != key.size(0):
            raise ValueError(
                f"queries {tuple(query.shape)} do not fit keys {tuple(key.shape)}, values {tuple(value.shape)}"
            )
        scores_shape = (*query.shape[:3], key.size(2))
        for name, given in (("mask", self.attn_mask), ("bias", self.bias)):
            if given is None:
                continue
            if given.dim() != 4 or any(
                size not in (1, full) for size, full in zip(given.shape, scores_shape, strict=True)
            ):
                raise ValueError(
                    f"the attention {name} is {tuple(given.shape)}, which does not broadcast to {scores_shape}"
                )
        if self.attn_mask is not None and self.attn_mask.dtype != torch.bool:
            raise ValueError(f"the attention mask is {self.attn_mask.dtype}; it must be bool, where True hides a key")
        slopes = self.alibi_slopes
        if slopes is not None and tuple(slopes.shape) not in ((1, query.size(1)), tuple(query.shape[:2])):
            raise ValueError(f"the ALiBi slopes are {tuple(slopes.shape)}, for queries of {tuple(query.shape)}")

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Returns ``compute()``, cached under ``key`` in the ``shared`` dict if there is one."""
        if self.shared is None:
            return compute()
        if key not in self.shared:
            self.shared[key] = compute()
        result: _Result = self.shared[key]
        return result

    def queries_with_keys(self, q_len: int, kv_len: int) -> slice:
        """Returns the range of queries that have at least one key in their window."""
        if not kv_len or (self.left is not None and self.right is not None and self.left + self.right < 0):
            return slice(0, 0)
        start = 0 if self.right is None else min(q_len, max(0, q_len - kv_len - self.right))
        stop = q_len if self.left is None else min(q_len, q_len + self.left)
        return slice(start, max(start, stop))

    def visible_keys(self, rows: slice, q_len: int, kv_len: int) -> slice:
        """Returns the range of keys that lie in the window of at least one query in ``rows``."""
        offset = kv_len - q_len
        start = 0 if self.left is None else max(0, rows.start + offset - self.left)
        stop = kv_len if self.right is None else min(kv_len, rows.stop + offset + self.right)
        return slice(start, max(start, stop))

    def within(self, rows: slice, columns: slice, q_len: int, kv_len: int) -> AttentionOptions:
        """Returns the options for one block of the score matrix, without window bounds that hide nothing there."""
        shift = (q_len - rows.stop) - (kv_len - columns.stop)  # realigns to the block's bottom-right corner
        left = None if self.left is None else self.left + shift
        right = None if self.right is None else self.right - shift
        return replace(
            self,
            shift=self.shift + shift,
            left=None if left is None or left >= columns.stop - columns.start - 1 else left,
            right=None if right is None or right >= rows.stop - rows.start - 1 else right,
            attn_mask=None if self.attn_mask is None else slice_scores(self.attn_mask, rows, columns),
            bias=None if self.bias is None else slice_scores(self.bias, rows, columns),
        )

    def mask(self, q_len: int, kv_len: int, device: torch.device) -> Tensor | None:
        """Returns ``attn_mask`` and the window as one 4-D mask (True hides a key), or None if there is neither."""
        attn_mask = self.attn_mask
        if self.has_window:
            visible = torch.ones(q_len, kv_len, dtype=torch.bool, device=device)
            if self.left is not None:
                visible = visible.triu_(kv_len - q_len - self.left)
            if self.right is not None:
                visible = visible.tril_(kv_len - q_len + self.right)
            outside = visible.logical_not_()[None, None]
            attn_mask = outside if attn_mask is None else attn_mask | outside
        return attn_mask

    def blank_rows(self, q_len: int, kv_len: int) -> Tensor | None:
        """Returns a mask of the queries for which ``attn_mask`` hides every key in the window.

        It broadcasts to [batch, num_heads, q_len, 1], and is None if there is no ``attn_mask``.
        """
        if self.attn_mask is None:
            return None
        if not self.has_window or self.attn_mask.size(2) > 1:
            return self.mask(q_len, kv_len, self.attn_mask.device).all(-1, keepdim=True)  # type: ignore[union-attr]
        visible_before = F.pad((~self.attn_mask).expand(-1, -1, -1, kv_len).cumsum(-1), (1, 0))
        own_key = torch.arange(kv_len - q_len, kv_len, device=self.attn_mask.device)
        reach = q_len + kv_len
        start = (own_key - (reach if self.left is None else self.left)).clamp(0, kv_len)
        stop = (own_key + (reach if self.right is None else self.right) + 1).clamp(0, kv_len)
        return (visible_before[..., start] == visible_before[..., stop]).transpose(2, 3)

    def query_blocks(self, q_len: int, kv_len: int, block_size: int) -> Iterator[tuple[slice, slice, AttentionOptions]]:
        """Yields (rows, visible columns, options) for each block of queries that has a key in its window."""
        for start in range(0, q_len, block_size):
            rows = slice(start, min(q_len, start + block_size))
            columns = self.visible_keys(rows, q_len, kv_len)
            if columns.stop > columns.start:
                yield rows, columns, self.within(rows, columns, q_len, kv_len)

    def with_causal_mask_as_window(self, q_len: int, kv_len: int) -> AttentionOptions:
        """Returns equivalent options with ``right=0`` if the mask hides all future keys.

        The mask is dropped if it hides nothing else. A kernel can skip the half that a window hides, but not the half
        that a mask does.
        """
        if self.attn_mask is None or q_len == 1 or self.attn_mask.shape[-2:] != (q_len, kv_len):
            return self
        hides_only_future, shows_future = self.once("causality", partial(_compare_with_causal, self.attn_mask))
        if hides_only_future:
            return replace(self, right=0, attn_mask=None)
        return self if shows_future else replace(self, right=0)


def _compare_with_causal(attn_mask: Tensor) -> tuple[bool, bool]:
    """Returns whether the mask is exactly causal, and whether it shows any future key. Costs one host sync."""
    q_len, kv_len = attn_mask.shape[-2:]
    step = max(_ROWS_COMPARED, -(-q_len // 64))  # a block of rows at a time, as a copy of a long mask is large
    found = []
    for start in range(0, q_len, step):
        rows = attn_mask[..., start : start + step, :]
        future = torch.ones(rows.shape[-2:], dtype=torch.bool, device=rows.device).triu_(kv_len - q_len + 1 + start)
        differs = rows ^ future
        found.append(torch.stack([differs.any(), differs.logical_and_(future).any()]))
    differs_anywhere, differs_in_future = torch.stack(found).any(0).tolist()
    return not differs_anywhere, differs_in_future


def slice_scores(scores: Tensor, rows: slice, columns: slice) -> Tensor:
    """Slices a mask or a bias to a block of the scores, except along a dimension that broadcasts."""
    return scores[..., rows if scores.size(-2) > 1 else slice(None), columns if scores.size(-1) > 1 else slice(None)]


def unmask_empty_rows(attn_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mask with its fully masked rows unmasked, and a [..., q_len, 1] mask of those rows.

    Kernels disagree on what a query with no visible key gives, so the caller zeroes the output of these rows itself.
    """
    fully_masked = attn_mask.all(-1, keepdim=True)
    return attn_mask & ~fully_masked, fully_masked
