"""Measures what share of a forward pass runs on whole sequences, so that every rank of a group repeats it.

    meter = Meter()
    with meter.split(ranks):                    # this rank does 1/ranks of the work in this block
        ...
        with meter.whole("Mixer", "it scans"):  # blocks nest, and the innermost one gets the work
            ...
    entry = meter.entry(rule, "the model", tokens)

Work is counted in two ways: the FLOPs of matrix products, convolutions and attention, and the bytes that operators
write. A scan does few FLOPs for its time and memory, so the share that is reported is the larger of the two.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autopatch.base.outcomes import WholeEntry, WholePart

if TYPE_CHECKING:
    from torch._ops import OpOverload

_COLLECTIVES = ("c10d", "_c10d_functional")
_NAMED_IN_MESSAGES = 3
_running: ContextVar[Meter | None] = ContextVar("autopatch_meter", default=None)


@dataclass
class _Account:
    ranks: int = 1  # how many ranks each do a different piece of this size
    flops: int = 0
    written: int = 0  # in bytes
    names: dict[str, None] = field(default_factory=dict)


class Meter(TorchDispatchMode):
    """Counts the work of the operators that run inside its blocks. It slows them, so use it for one step only."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._split: dict[int, _Account] = {}
        self._whole: dict[tuple[str, str], _Account] = {}
        self._open: list[_Account] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets compiled code stay compiled. Uncompiled, flex attention would build its [seq, seq] scores."""
        return True

    def split(self, ranks: int) -> AbstractContextManager[None]:
        """Counts a block in which each of ``ranks`` ranks works on its own shard."""
        return self._counting(self._split.setdefault(ranks, _Account(ranks)))

    def whole(self, part: str, why: str, name: str = "") -> AbstractContextManager[None]:
        """Counts a block that every rank repeats. ``part`` is a class's name, and ``name`` the module's own."""
        account = self._whole.setdefault((part, why), _Account())
        account.names.update(dict.fromkeys([name] * bool(name)))
        return self._counting(account)

    @contextmanager
    def _counting(self, account: _Account) -> Iterator[None]:
        with nullcontext() if self._open else self:
            self._open.append(account)
            token = _running.set(self)
            try:
                yield
            finally:
                _running.reset(token)
                self._open.pop()

    def __torch_dispatch__(self, operator: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        if self._open and not getattr(operator, "is_view", False) and operator.namespace not in _COLLECTIVES:
            # A deferred tensor has not been written.
            results = [x for x in tree_leaves(output) if type(x) is Tensor and not x.is_meta]
            self._open[-1].written += sum(x.numel() * x.element_size() for x in results)
            self._open[-1].flops += _flops(operator, args, results[0]) if results else 0
        return output

    def entry(self, rule: str, model: str, tokens: int) -> WholeEntry:
        """Returns the report's entry. Each share is of the work that one rank would do without the split."""
        accounts = [*self._split.values(), *self._whole.values()]
        all_flops = sum(account.flops * account.ranks for account in accounts) or 1
        all_written = sum(account.written * account.ranks for account in accounts) or 1

        def shares(*some: _Account) -> tuple[float, float]:
            flops, written = sum(one.flops for one in some), sum(one.written for one in some)
            return round(flops / all_flops, 4), round(written / all_written, 4)

        parts = []
        for (part, why), account in self._whole.items():
            flops, written = shares(account)
            parts.append(WholePart(part=part, modules=list(account.names), why=why, flops=flops, bytes=written))
        parts.sort(key=_share, reverse=True)
        flops, written = shares(*self._whole.values())
        share = max(flops, written)
        return WholeEntry(rule=rule, model=model, tokens=tokens, share=share, flops=flops, bytes=written, parts=parts)


def on_shards(ranks: int) -> AbstractContextManager[None]:
    """Counts a block as split, if a meter is running. It is for code that has no meter at hand."""
    meter = _running.get()
    return meter.split(ranks) if meter else nullcontext()


def _flops(operator: OpOverload, args: Any, result: Tensor) -> int:
    """Goes by the operator's name, to cover the fused operators of other back ends, which torch's counter lacks."""
    name, operands = operator.name(), [x for x in args if isinstance(x, Tensor)]
    if "attention" in name and len(operands) >= 3 and all(x.dim() == 4 for x in operands[:3]):
        query, key, value = operands[:3]
        keys = key.size(2) if operator.namespace == "aten" else max(key.shape[1:3])  # its layout is not known
        return 2 * query.shape[:3].numel() * keys * (key.size(3) + value.size(3))
    name = name.partition("::")[2].partition(".")[0].strip("_")
    if name in ("addmm", "baddbmm", "addmv"):
        return 2 * result.numel() * operands[1].size(-1)
    if name in ("mm", "bmm", "mv", "linear", "matmul") or name.endswith("_mm") or "grouped_mm" in name:
        return 2 * result.numel() * operands[0].size(-1)
    return 2 * result.numel() * operands[1].shape[1:].numel() if name in ("convolution", "conv1d") else 0


def _share(part: WholePart) -> float:
    return max(part["flops"], part["bytes"])


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 or not share else "under 1%"


def main_parts(entry: WholeEntry) -> list[WholePart]:
    """Returns the parts that matter. A layer that only adds up what its children return is not among them."""
    return [part for part in entry["parts"] if _share(part) >= _share(entry["parts"][0]) / 5]


def describe(entry: WholeEntry, is_upper_bound: bool = False) -> str:
    """Returns the warning for the start of a run."""
    lines = [
        f"under --cp, {'at most ' * is_upper_bound}{_percent(entry['share'])} of the work in the layers of "
        f"{entry['model']} runs whole on every rank ({_percent(entry['flops'])} of the FLOPs and "
        f"{_percent(entry['bytes'])} of the bytes written, at {entry['tokens']} tokens):"
    ]
    for part in (named := main_parts(entry)[:_NAMED_IN_MESSAGES]):
        first, more = part["modules"][:1], len(part["modules"]) - 1
        place = f' ("{first[0]}"{f" and {more} more" * (more > 0)})' if first else ""
        lines.append(f"  {part['part']}{place}, {_percent(_share(part))}: {part['why']}.")
    if others := len(entry["parts"]) - len(named):
        lines.append(f'  The report has {others} more under "whole".')
    return "\n".join(lines)
