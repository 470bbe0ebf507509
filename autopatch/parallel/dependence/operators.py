"""Propagation rules, which give the shadows of an operator's results from those of its operands.

A shadow has, for each element of a tensor, an int64 with one bit for each token that the element may depend on. Higher
bits are flags, such as ``POSITIONAL`` for a dependence on a token's position or on the sequence length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autopatch.parallel.dependence import shadows
from autopatch.parallel.dependence.shadows import (
    ARANGES,
    POSITIONAL,
    ROW_INDEX,
    TOKENS,
    UNWRITTEN,
    Shadows,
    scalar,
    union_along,
)

if TYPE_CHECKING:
    from torch._ops import OpOverload


@dataclass
class OperatorCall:
    """Holds one call of an operator: its arguments and, once it has run, its output."""

    operator: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shadows: Shadows
    output: Any = None
    routes_tokens: bool = False  # set by its rule if it selects or sorts tokens, as MoE routing does

    @cached_property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__).strip("_")

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name, including defaults."""
        parameters = self.operator._schema.arguments
        defaults = {parameter.name: parameter.default_value for parameter in parameters}
        return {**defaults, **dict(zip(defaults, self.args, strict=False)), **self.kwargs}

    @cached_property
    def operands(self) -> list[Tensor]:
        inputs = self.args, {name: value for name, value in self.kwargs.items() if name != "out"}
        return [item for item in tree_leaves(inputs) if isinstance(item, Tensor)]

    @property
    def results(self) -> list[Tensor]:
        return [item for item in tree_leaves(self.output) if isinstance(item, Tensor)]

    def written(self) -> Iterator[Tensor]:
        """Yields the tensors that the operator modifies in place."""
        for parameter in self.operator._schema.arguments:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                yield from (item for item in tree_leaves(self.arguments[parameter.name]) if isinstance(item, Tensor))

    def shadow_of(self, value: Any) -> Tensor:
        return self.shadows.of(value) if isinstance(value, Tensor) else scalar()

    def is_token_axis(self, tensor: Tensor, dim: int) -> bool:
        return tensor.dim() > 0 and (
            self.shadows.is_token_sized(tensor.size(dim)) or shadows.varies(self.shadow_of(tensor), dim)
        )


ShadowRule = Callable[[OperatorCall], Tensor | list[Tensor]]  # one shadow for all results, or one for each
_RULES: dict[str, ShadowRule] = {}
_R = TypeVar("_R", bound=ShadowRule)


def _rule(names: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def rule_for(call: OperatorCall) -> ShadowRule:
    if torch.Tag.pointwise in call.operator.tags:
        return pointwise
    if "grouped_mm" in call.name:
        return _grouped_gemm
    if call.name == "npu_dtype_cast":  # torch_npu calls it inside other operators, as in softmax(..., dtype=...)
        return pointwise
    return _RULES.get(call.name, unknown) if call.operator.namespace == "aten" else unknown


def unknown(call: OperatorCall) -> Tensor:
    """Makes every result depend on all that any operand depends on. It is the rule for operators without one."""
    bits = reduce(or_, (shadows.union(call.shadow_of(operand)) for operand in call.operands), 0)
    is_token_sized = any(call.shadows.is_token_sized(size) for operand in call.operands for size in operand.shape)
    return scalar(bits | POSITIONAL * is_token_sized)


@_rule("""to_copy clone masked_fill where floor_divide hardswish hardsigmoid hardtanh leaky_relu elu celu softplus mish
gelu silu threshold log_sigmoid_forward prelu_kernel rsub native_dropout bernoulli poisson complex polar lift_fresh_copy
abs eq ne lt le gt ge and or xor iand ior ixor lshift rshift round""")
def pointwise(call: OperatorCall) -> Tensor:
    is_drawn = call.name == "bernoulli" and call.operator._schema.is_mutable
    return reduce(or_, map(call.shadow_of, call.operands[is_drawn:]), scalar())


@_rule("copy fill")
def _copy(call: OperatorCall) -> Tensor:
    return call.shadow_of(call.args[1])


@_rule("""zeros ones full scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full zero rand randn
randint rand_like randn_like randint_like uniform exponential random""")
def constant(_call: OperatorCall) -> Tensor:
    """Returns an empty shadow: the result is the same for each token, or drawn from the same distribution."""
    return scalar()


@_rule("normal")
def _normal(call: OperatorCall) -> Tensor:
    return scalar() if call.operator._schema.is_mutable else pointwise(call)


@_rule("empty empty_like empty_strided new_empty new_empty_strided")
def unwritten(_call: OperatorCall) -> Tensor:
    return scalar(UNWRITTEN)


def _over(call: OperatorCall, dims: list[int]) -> list[Tensor]:
    """Makes each result depend on everything along ``dims`` of the operands. A result may have those dims reduced."""
    first, shadow = call.operands[0], pointwise(call)
    whole = union_along(shadow, dims) | POSITIONAL * any(
        call.shadows.is_token_sized(first.size(dim)) for dim in dims if first.dim()
    )
    return [whole if result.dim() == whole.dim() else whole.reshape(result.shape) for result in call.results]


@_rule("""sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp norm
linalg_vector_norm median kthvalue mode count_nonzero softmax log_softmax safe_softmax cumsum cumprod cummax cummin
logcumsumexp topk glu fft_r2c fft_c2c fft_c2r""")
def _along_dims(call: OperatorCall) -> Tensor | list[Tensor]:
    dim = call.arguments.get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    return _over(call, dims) if dims else unknown(call)


@_rule("multinomial")
def _along_the_last(call: OperatorCall) -> list[Tensor]:
    return _over(call, [-1])


@_rule("native_layer_norm fused_rms_norm")
def _norm(call: OperatorCall) -> list[Tensor]:
    return _over(call, list(range(-len(call.args[1]), 0)))


@_rule("native_group_norm")
def _group_norm(call: OperatorCall) -> list[Tensor]:
    whole = union_along(call.shadow_of(call.args[0]), range(1, call.args[0].dim()))
    whole = whole | reduce(or_, (shadows.union(call.shadow_of(operand)) for operand in call.operands[1:]), 0)
    return [whole, *[whole.view(-1, 1)] * 2]


@_rule("triu tril")
def _triangle(call: OperatorCall) -> Tensor:
    return pointwise(call) | POSITIONAL * any(call.is_token_axis(call.args[0], dim) for dim in (-2, -1))


@_rule("mm bmm addmm baddbmm int_mm mv addmv")
def _matmul(call: OperatorCall) -> Tensor:
    *added, left, right = map(call.shadow_of, call.operands)
    product = (
        union_along(left, [-1])[:, 0] | union_along(right)
        if right.dim() == 1
        else union_along(left, [-1]) | union_along(right, [-2])
    )
    return reduce(or_, added, product | POSITIONAL * call.shadows.is_token_sized(left.size(-1)))


def _grouped_gemm(call: OperatorCall) -> Tensor:
    """Propagates through a grouped GEMM, where each output row depends on its input row and the weights."""
    rows, weight = call.operands[:2]
    if (rows.dim(), weight.dim()) != (2, 3):
        return unknown(call)
    call.routes_tokens = True
    return union_along(call.shadow_of(rows), [1]) | shadows.union(call.shadow_of(weight))


@_rule("convolution")
def _convolution(call: OperatorCall) -> Tensor:
    image, weight = call.args[:2]
    alone = [
        dim
        for dim in range(2, image.dim())
        if weight.size(dim) == 1 and image.size(dim) == call.output.size(dim) and max(call.arguments["stride"]) == 1
    ]
    whole = union_along(call.shadow_of(image), [dim for dim in range(1, image.dim()) if dim not in alone])
    return whole | reduce(or_, (shadows.union(call.shadow_of(operand)) for operand in call.operands[1:]))


PRODUCTS = (_matmul, _grouped_gemm, _convolution)


@_rule("cat stack repeat flip roll constant_pad_nd unsafe_view")
def _movement(call: OperatorCall) -> Tensor:
    """Propagates through an operator that only moves elements, by running it on the shadows."""
    args = tree_map_only(Tensor, lambda operand: call.shadow_of(operand).contiguous(), call.args)
    options = {name: value for name, value in call.kwargs.items() if name != "out"}
    moved: Tensor = call.operator.overloadpacket(*args[: 2 if call.name == "constant_pad_nd" else None], **options)
    return moved


def _on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda index: index.detach().cpu(), value)


def _of_index(shadow: Tensor) -> Tensor:
    """Clears the shadow of row indices into a token dimension, since the rule follows where they point."""
    return shadow.masked_fill(shadow & (ROW_INDEX | sum(ARANGES)) != 0, 0)


def _picked(call: OperatorCall, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the flat position in ``tensor`` of each element that an index picks, and the index's shadow."""
    positions = torch.arange(tensor.numel(), device="cpu").view(tensor.shape)
    if "indices" in call.arguments:
        indices, dims, chosen = call.arguments["indices"], [], []
        for index in indices:
            width = index.dim() if index is not None and index.dtype == torch.bool else 1
            dims += [index is not None] * width
            if index is not None:
                chosen.append(
                    call.shadow_of(index)[index.cpu()] if index.dtype == torch.bool else call.shadow_of(index)
                )
        indexed = [dim for dim, is_indexed in enumerate(dims) if is_indexed]
        positions, shadow = torch.ops.aten.index(positions, _on_host(indices)), reduce(or_, chosen)
        before = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
        call.routes_tokens = any(index is not None and index.dtype == torch.bool for index in indices)
    else:
        index, before = call.arguments["index"], call.arguments["dim"] % max(1, tensor.dim())
        indexed, shadow = [before], call.shadow_of(index)
        if call.name.startswith("index_"):
            positions = positions.index_select(before, index.cpu())
        else:
            positions, before = positions.gather(before, index.cpu()), 0
    if any(call.is_token_axis(tensor, dim) for dim in indexed):
        call.routes_tokens, shadow = True, _of_index(shadow)
    return positions, shadow.reshape((*shadow.shape, *[1] * (positions.dim() - before - shadow.dim())))


@_rule("index unsafe_index index_select gather")
def _read(call: OperatorCall) -> Tensor:
    source = call.args[0]
    if call.shadows.known(source) is None and source.numel() > 2**20:  # a weight too large to enumerate
        return _from_weight(call)
    positions, index = _picked(call, source)
    return call.shadow_of(source).flatten()[positions] | index


def _from_weight(call: OperatorCall) -> Tensor:
    indices = call.arguments.get("indices") or [call.arguments["index"]]
    if len(indices) > 1 or call.arguments.get("dim", 0) != 0 or call.name == "gather" or indices[0].dtype == torch.bool:
        return unknown(call)
    index = call.shadow_of(indices[0]) | call.shadow_of(call.args[0])[(0,) * call.args[0].dim()]
    return index.reshape((*index.shape, *[1] * (call.args[0].dim() - 1)))


@_rule("embedding")
def _embedding(call: OperatorCall) -> Tensor:
    weight, indices = call.args[:2]
    if call.shadows.known(weight) is not None:
        return unknown(call)
    return call.shadow_of(indices)[..., None] | call.shadow_of(weight)[0, 0]


@_rule("index_put index_put_impl index_add index_copy index_fill scatter scatter_add scatter_reduce")
def _write(call: OperatorCall) -> Tensor:
    target = call.args[0]
    source = next((call.arguments[name] for name in ("values", "source", "src") if name in call.arguments), None)
    positions, index = _picked(call, target)
    written = call.shadow_of(source)
    if call.name.startswith("scatter") and source is not None:
        written = written[tuple(map(slice, positions.shape))]
    elif written.dim() > positions.dim():
        written = written.reshape(written.shape[-positions.dim() :])
    shadow = call.shadow_of(target).flatten().clone()
    if not (call.arguments.get("accumulate") or call.arguments.get("reduce") or call.name.endswith("_add")):
        shadow[positions] = 0
    np.bitwise_or.at(
        shadow.numpy(), positions.flatten().numpy(), (written | index).expand(positions.shape).flatten().numpy()
    )
    shadow = shadow.view(target.shape)
    return shadow if call.routes_tokens else shadow | _passed_over(call, index)


def _passed_over(call: OperatorCall, index: Tensor) -> Tensor:
    """Returns the shadow that all of the target gains, because the index decides which elements stay unchanged."""
    target, dim = call.args[0], call.arguments.get("dim", 0)
    if (
        call.name.startswith("scatter")
        and union_along(index, [dim]).shape == union_along(call.shadow_of(target), [dim]).shape
    ):
        return union_along(index, [dim])
    return union_along(index).view(())


@_rule("sort")
def _sort(call: OperatorCall) -> Tensor | list[Tensor]:
    keys, dim = call.args[0], call.arguments["dim"]
    if keys.is_floating_point() or not call.is_token_axis(keys, dim) or shadows.is_mixed(call.shadow_of(keys)):
        return _along_dims(call)
    call.routes_tokens = True
    return [call.shadow_of(keys).gather(dim, call.output[1].cpu()), scalar(ROW_INDEX)]


@_rule("nonzero")
def _nonzero(call: OperatorCall) -> Tensor:
    """Propagates through ``nonzero``. Without a token dimension, it is taken to list the experts that got tokens."""
    mask, call.routes_tokens = call.args[0], True
    if not any(map(call.shadows.is_token_sized, mask.shape)):
        return scalar()
    return scalar(TOKENS if shadows.is_mixed(call.shadow_of(mask)) else ROW_INDEX)
