"""Lets Megatron's tokenizers, which were written for transformers 4, work on transformers 5."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function


def with_additional_special_tokens(original: Function) -> Function:
    @wraps(original)
    def add_special_tokens(self: Any, *args: Any, **kwargs: Any) -> Any:
        added = original(self, *args, **kwargs)
        # Megatron copies the attributes that this list names.
        if "additional_special_tokens" not in self.tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
            self.additional_special_tokens = list(self.tokenizer.extra_special_tokens)
        return added

    return add_special_tokens


def in_order_of_ids(original: Function) -> Function:
    @wraps(original)
    def inv_vocab(self: Any) -> Any:
        tokens = original(self)
        if tokens is not getattr(self, "_autopatch_sorted", None):  # Megatron keeps one dictionary
            entries = sorted(tokens.items())
            tokens.clear()
            tokens.update(entries)
            self._autopatch_sorted = tokens
        return tokens

    return inv_vocab
