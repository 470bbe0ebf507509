"""Says where the arguments of each mixer function have their tokens and their heads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from autopatch.base.types import Function
from autopatch.parallel.mixers import Layout
from autopatch.patches.transformers.context_parallel.tokens import Arguments, tensors_in


class Operand(NamedTuple):
    """Describes a tensor argument."""

    layout: Layout
    bounds: tuple[float, float] = (-1, 1)  # random values between these keep the function's results finite


class Mixer(NamedTuple):
    """Describes a function that mixes tokens. Its first argument has the tokens, and its result is one tensor."""

    parameters: dict[str, Operand | None]  # in their order; None for one that is no tensor, or that is not split
    result: Layout
    heads_of: str = ""  # for a recurrence: the operand that has as many heads as the result
    reach: Callable[[Mapping[str, Any]], int] | None = None  # for a convolution: how many earlier tokens it reads


_BY_HEAD, _BY_CHANNEL, _OF_HEAD = Layout(tokens=1, heads=2), Layout(tokens=2, heads=1), Layout(tokens=None, heads=0)
_DECAY, _FRACTION = (-0.3, 0), (0, 1)

_DELTA_RULE = Mixer(
    {
        "query": Operand(_BY_HEAD),
        "key": Operand(_BY_HEAD, (-0.1, 0.1)),
        "value": Operand(_BY_HEAD),
        "g": Operand(_BY_HEAD, _DECAY),
        "beta": Operand(_BY_HEAD, _FRACTION),
    },
    _BY_HEAD,
    heads_of="value",
)

MIXERS = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": Mixer(
        {
            "hidden_states": Operand(_BY_HEAD),
            "dt": Operand(_BY_HEAD, _FRACTION),
            "A": Operand(_OF_HEAD, _DECAY),
            "B": Operand(_BY_HEAD),
            "C": Operand(_BY_HEAD),
            "chunk_size": None,
            "D": Operand(_OF_HEAD),
            "dt_bias": Operand(_OF_HEAD, _FRACTION),
        },
        _BY_HEAD,
        heads_of="hidden_states",
    ),
    "mamba_selective_scan": Mixer(
        {
            "hidden_states": Operand(_BY_CHANNEL),
            "dt": Operand(_BY_CHANNEL, _FRACTION),
            "A": Operand(_OF_HEAD, _DECAY),
            "B": Operand(Layout(tokens=2, heads=None)),
            "C": Operand(Layout(tokens=2, heads=None)),
            "D": Operand(_OF_HEAD),
            "z": Operand(_BY_CHANNEL),
            "delta_bias": Operand(_OF_HEAD, _FRACTION),
        },
        _BY_CHANNEL,
        heads_of="hidden_states",
    ),
    "causal_conv1d_fn": Mixer(
        {
            "hidden_states": Operand(_BY_CHANNEL),
            "weight": Operand(_OF_HEAD),
            "bias": Operand(_OF_HEAD),
            "activation": None,
            "dilation": None,
        },
        _BY_CHANNEL,
        reach=lambda values: (values["weight"].size(-1) - 1) * values.get("dilation", 1),
    ),
    "dynamic_causal_conv1d_fn": Mixer(
        {
            "hidden_states": Operand(_BY_CHANNEL),
            "static_weight": Operand(Layout(tokens=None, heads=1)),
            "dynamic_weights": Operand(_BY_HEAD),
        },
        _BY_HEAD,
        reach=lambda values: values["dynamic_weights"].size(-1) - 1,
    ),
}


class Call(NamedTuple):
    """One call of a mixer function."""

    name: str
    function: Function
    arguments: Arguments

    @classmethod
    def of(cls, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = [*MIXERS[name].parameters, *(f"#{index}" for index in range(len(args)))]
        return cls(name, function, Arguments({**dict(zip(names, args, strict=False)), **kwargs}, len(args)))

    @property
    def mixer(self) -> Mixer:
        return MIXERS[self.name]

    @property
    def operands(self) -> dict[str, tuple[Tensor, Layout]]:
        """The tensors that the table describes."""
        return {
            name: (value, operand.layout)
            for name, value in self.arguments.values.items()
            if (operand := self.mixer.parameters.get(name)) and isinstance(value, Tensor)
        }

    @property
    def others(self) -> dict[str, Any]:
        """The other arguments. A layer passes on whatever keywords the model was given, such as ``seq_idx``."""
        operands = self.operands
        return {name: value for name, value in self.arguments.values.items() if name not in operands}

    @property
    def num_heads(self) -> int:
        tensor, layout = self.operands[self.mixer.heads_of]
        assert layout.heads is not None
        return tensor.size(layout.heads)

    def given(self, /, **changed: Any) -> Call:
        """Returns this call with other values for some of its arguments."""
        return self._replace(arguments=self.arguments.edited(changed.get))

    @property
    def left_out(self) -> list[str]:
        """The arguments that are None in a split call. The check shows that the function has no use for them.

        They are floats, such as the rotary embedding, and for a convolution the offsets in the whole sequence.
        """
        return [
            name
            for name, value in self.others.items()
            if (self.mixer.reach and is_offsets(name))
            or any(tensor.dim() and tensor.is_floating_point() for tensor in tensors_in(value))
        ]

    def trimmed(self) -> Call:
        return self.given(**dict.fromkeys(self.left_out))

    def run(self) -> Any:
        return self.arguments.pass_to(self.function)


def is_offsets(name: str) -> bool:
    return name.startswith("cu_seq")


def output_of(result: Any) -> Tensor:
    """Returns a mixer's output. The delta rules return it beside a last state, which is None without a cache."""
    output: Tensor = result[0] if isinstance(result, tuple) else result
    return output


def with_output(result: Any, output: Tensor) -> Any:
    return (output, *result[1:]) if isinstance(result, tuple) else output
