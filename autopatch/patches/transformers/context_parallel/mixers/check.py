"""Checks on random inputs that a mixer function gives the same results when it is split. Its name proves nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autopatch.parallel.dependence import NotPerToken
from autopatch.parallel.mixers import count_groups, prepended, share_of
from autopatch.parallel.split import even_ranges
from autopatch.parallel.ulysses import Heads
from autopatch.patches.transformers.context_parallel.mixers.calls import Call, is_offsets, output_of
from autopatch.patches.transformers.context_parallel.tokens import Tokens, map_tensors, tensors_in

_PIECES = 3  # a convolution is cut twice: within a packed sequence, and just after the start of one
_PIECE_LENGTH = 8  # beyond the reach of a convolution


def sample_result(call: Call, tokens: Tokens, token_dims: Mapping[str, int], cp_size: int) -> Any:
    """Returns the function's result for random inputs. Raises ``NotPerToken`` unless its parts give the same.

    ``token_dims`` has the sequence dimension of each argument that has one. The layer's own inputs would not do, since
    they are all zeros if its weights are.
    """
    reach = call.mixer.reach(call.arguments.values) if call.mixer.reach else 0
    pieces = even_ranges(_PIECES * (reach + _PIECE_LENGTH), _PIECES)
    sample = _with_random_inputs(call, tokens, token_dims, pieces)
    result = sample.run()
    if len(list(tensors_in(result))) != 1:
        raise NotPerToken(f"it asks {call.name} for its last state")
    expected = output_of(result)
    if call.mixer.reach:
        pairs = _by_pieces(sample.trimmed(), expected, token_dims, pieces, reach)
        fault = f"its {call.name} is not a short causal convolution"
    else:
        pairs, fault = _by_heads(sample.trimmed(), expected, cp_size), f"its {call.name} mixes heads"
    is_half = torch.is_autocast_enabled(expected.device.type) or any(x.itemsize < 4 for x, _ in call.operands.values())
    tolerance = 3e-2 if is_half else 3e-3  # float32 may run in TF32
    for found, exact in pairs:
        if found.shape != exact.shape or not (found - exact).abs().max() <= tolerance * exact.abs().max():
            raise NotPerToken(fault)
    return result


def _with_random_inputs(call: Call, tokens: Tokens, token_dims: Mapping[str, int], pieces: list[range]) -> Call:
    """Returns the call for as many random tokens as ``pieces`` has. If it is packed, they are two sequences."""
    noise, length, second_start = torch.Generator().manual_seed(0), pieces[-1].stop, pieces[-1].start - 1

    def drawn(like: Tensor, dim: int | None, bounds: tuple[float, float] = (-1, 1)) -> Tensor:
        shape = [length if axis == dim else size for axis, size in enumerate(like.shape)]
        values = torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(*bounds, generator=noise).to(like)
        # Joining them to none of the real tokens gives them the same memory order.
        return values if dim is None else prepended(values, like.narrow(dim, 0, 0), dim)

    def argument(name: str, value: Any) -> Any:
        dim = token_dims.get(name)
        if isinstance(value, Tensor):
            if operand := call.mixer.parameters.get(name):
                return drawn(value, dim, operand.bounds)
            if is_offsets(name):
                return value.new_tensor([0, second_start, length])
            if dim is not None:
                numbers = drawn(value, dim).fill_(1).contiguous()
                numbers.narrow(dim, 0, second_start).zero_()
                return numbers
        return map_tensors(lambda x: drawn(x, tokens.dim_of(x)), value) if name in call.left_out else value

    return call._replace(arguments=call.arguments.edited(argument))


def _by_heads(call: Call, expected: Tensor, cp_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields what each rank's heads give alone, and what they give among all heads."""
    operands, num_heads = call.operands, call.num_heads
    for heads in Heads.of_each_rank(num_heads, count_groups(num_heads, operands), cp_size)[:num_heads]:
        shares = {name: share_of(tensor, layout, heads, num_heads) for name, (tensor, layout) in operands.items()}
        yield output_of(call.given(**shares).run()), share_of(expected, call.mixer.result, heads, num_heads)


def _by_pieces(
    call: Call, expected: Tensor, token_dims: Mapping[str, int], pieces: list[range], reach: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields what each piece of the sequence gives with its halo alone, and what it gives among all tokens."""
    values, dim = call.arguments.values, call.mixer.result.tokens
    assert dim is not None
    for piece in pieces:
        halo = min(reach, piece.start)
        parts = {
            name: values[name].narrow(at, piece.start - halo, halo + len(piece)) for name, at in token_dims.items()
        }
        found = output_of(call.given(**{name: part.clone() for name, part in parts.items()}).run())
        yield found.narrow(dim, halo, len(piece)), expected.narrow(dim, piece.start, len(piece))
