"""Makes datasets leave out the pad token, as they do with MindSpeed's tokenizer."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches.megatron.mindspeed.parsing import features


def with_end_as_pad(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if "end_as_pad" in features:
            tokenizer = self.config.tokenizer
            self._pad_token_id = tokenizer.eod if tokenizer.pad is None else tokenizer.pad

    return __init__
