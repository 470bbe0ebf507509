"""The numbers that a layer makes by counting its tokens, which on a shard would start again at 0."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from autopatch.parallel.dependence import callers

Places = frozenset[callers.Place]


class Shifting(TorchFunctionMode):  # type: ignore[misc]
    """Makes the counts at these lines of code begin where the tokens do."""

    def __init__(self, places: Places, tokens: range) -> None:
        super().__init__()
        self._places, self._tokens = places, tokens

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        is_count = getattr(function, "__name__", "") == "arange" and len(output) == len(self._tokens)
        return output + self._tokens.start if is_count and callers.place() in self._places else output
