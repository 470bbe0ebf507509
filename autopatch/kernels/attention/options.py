"""What an attention call asks for, beside its queries, keys and values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_Result = TypeVar("_Result")
# A ``shared`` dict that begins so has its mask used as it is, with no host sync to look for causality in it.
NOT_CAUSAL = {"causality": (False, True)}


@dataclass(frozen=True)
class AttentionOptions:
    """The last query lines up with the last key, as it must on top of a cache."""

    scale: float
    left: int | None = None  # how many earlier keys a query sees; None is all of them
    right: int | None = None  # how many later ones; 0 is causal
    attn_mask: Tensor | None = None  # True hides a key; 4-D, and broadcasts to [batch, heads, queries, keys]
    bias: Tensor | None = None  # added to the scaled scores; shaped like ``attn_mask``
    sinks: Tensor | None = None  # one more score for each head, which takes weight and has no value
    dropout: float = 0.0
    # Calls with one band, mask and size may pass one dict. Only the first then reads the mask, which is a host sync,
    # and builds an operator's form of it.
    shared: dict[Any, Any] | None = None

    @property
    def has_band(self) -> bool:
        return self.left is not None or self.right is not None

    def once(self, question: Hashable, compute: Callable[[], _Result]) -> _Result:
        """The result of ``compute``, which is called once for all calls that have this ``shared`` dict."""
        if self.shared is None:
            return compute()
        if question not in self.shared:
            self.shared[question] = compute()
        result: _Result = self.shared[question]
        return result

    def keys_seen(self, rows: slice, queries: int, keys: int) -> slice:
        """The keys that the band shows to any of these queries."""
        offset = keys - queries
        start = 0 if self.left is None else max(0, rows.start + offset - self.left)
        stop = keys if self.right is None else min(keys, rows.stop + offset + self.right)
        return slice(start, max(start, stop))

    def within(self, rows: slice, columns: slice, queries: int, keys: int) -> AttentionOptions:
        """The same request for a rectangle of the scores, with no limit that it cannot reach."""
        shift = (queries - rows.stop) - (keys - columns.stop)  # the rectangle has a corner of its own
        left = None if self.left is None else self.left + shift
        right = None if self.right is None else self.right - shift
        return replace(
            self,
            left=None if left is None or left >= columns.stop - columns.start - 1 else left,
            right=None if right is None or right >= rows.stop - rows.start - 1 else right,
            attn_mask=None if self.attn_mask is None else rectangle(self.attn_mask, rows, columns),
            bias=None if self.bias is None else rectangle(self.bias, rows, columns),
        )

    def mask(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """Everything that is hidden, the band included."""
        attn_mask = self.attn_mask
        if self.has_band:
            shown = torch.ones(queries, keys, dtype=torch.bool, device=device)
            if self.left is not None:
                shown = shown.triu_(keys - queries - self.left)
            if self.right is not None:
                shown = shown.tril_(keys - queries + self.right)
            outside = shown.logical_not_()[None, None]
            attn_mask = outside if attn_mask is None else attn_mask | outside
        return attn_mask

    def blank_rows(self, queries: int, keys: int) -> Tensor | None:
        """The queries for which ``attn_mask`` leaves no key in the band. Broadcasts to the output."""
        if self.attn_mask is None:
            return None
        if not self.has_band or self.attn_mask.size(2) > 1:
            return self.mask(queries, keys, self.attn_mask.device).all(-1, keepdim=True)  # type: ignore[union-attr]
        shown_before = F.pad((~self.attn_mask).expand(-1, -1, -1, keys).cumsum(-1), (1, 0))
        own_key = torch.arange(keys - queries, keys, device=self.attn_mask.device)
        reach = queries + keys
        start = (own_key - (reach if self.left is None else self.left)).clamp(0, keys)
        stop = (own_key + (reach if self.right is None else self.right) + 1).clamp(0, keys)
        return (shown_before[..., start] == shown_before[..., stop]).transpose(2, 3)

    def plan(self, queries: int, keys: int, step: int) -> Iterator[tuple[slice, slice, AttentionOptions]]:
        """Blocks of ``step`` queries, each with the keys that it can see and its own request."""
        for start in range(0, queries, step):
            rows = slice(start, min(queries, start + step))
            columns = self.keys_seen(rows, queries, keys)
            if columns.stop > columns.start:
                yield rows, columns, self.within(rows, columns, queries, keys)

    def with_causality_as_band(self, queries: int, keys: int) -> AttentionOptions:
        """A band lets a kernel skip the hidden half, and a mask does not."""
        if self.attn_mask is None or queries == 1 or self.attn_mask.shape[-2:] != (queries, keys):
            return self
        hides_only_future, shows_future = self.once("causality", partial(_compare_with_causal, self.attn_mask))
        if hides_only_future:
            return replace(self, right=0, attn_mask=None)
        return self if shows_future else replace(self, right=0)


def _compare_with_causal(attn_mask: Tensor) -> tuple[bool, bool]:
    """Whether it is the causal mask, and whether it shows some query a later key. One host sync reads both."""
    queries, keys = attn_mask.shape[-2:]
    future = torch.ones(queries, keys, dtype=torch.bool, device=attn_mask.device).triu_(keys - queries + 1)
    differs = attn_mask ^ future
    differs_anywhere, differs_in_future = torch.stack([differs.any(), differs.logical_and_(future).any()]).tolist()
    return not differs_anywhere, differs_in_future


def rectangle(scores: Tensor, rows: slice, columns: slice) -> Tensor:
    """Cuts a mask or a bias, but not along a dimension that broadcasts."""
    return scores[..., rows if scores.size(-2) > 1 else slice(None), columns if scores.size(-1) > 1 else slice(None)]


def open_blank_rows(attn_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Kernels disagree on a query that sees no key. This shows it all of them; zero its output afterwards."""
    blank = attn_mask.all(-1, keepdim=True)
    return attn_mask & ~blank, blank
