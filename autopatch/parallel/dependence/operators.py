"""The rule of each operator: the shadows of its results, from those of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autopatch.parallel.dependence import shadows
from autopatch.parallel.dependence.shadows import COUNTS, PLACED, ROW, TOKENS, UNWRITTEN, Shadows, along, scalar


@dataclass
class Step:
    """One call of an operator."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shadows: Shadows
    output: Any = None
    routes: bool = False  # whether its rule has found that it picks or sorts tokens

    @cached_property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__).strip("_")

    @cached_property
    def given(self) -> dict[str, Any]:
        """By name, with the defaults."""
        parameters = self.operator._schema.arguments
        defaults = {parameter.name: parameter.default_value for parameter in parameters}
        return {**defaults, **dict(zip(defaults, self.args, strict=False)), **self.kwargs}

    @cached_property
    def operands(self) -> list[Tensor]:
        given = self.args, {name: value for name, value in self.kwargs.items() if name != "out"}
        return [item for item in tree_leaves(given) if isinstance(item, Tensor)]

    @property
    def results(self) -> list[Tensor]:
        return [item for item in tree_leaves(self.output) if isinstance(item, Tensor)]

    def written(self) -> Iterator[Tensor]:
        for parameter in self.operator._schema.arguments:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                yield from (item for item in tree_leaves(self.given[parameter.name]) if isinstance(item, Tensor))

    def of(self, value: Any) -> Tensor:
        return self.shadows.of(value) if isinstance(value, Tensor) else scalar()

    def is_token_axis(self, tensor: Tensor, dim: int) -> bool:
        return tensor.dim() > 0 and (self.shadows.is_long(tensor.size(dim)) or shadows.varies(self.of(tensor), dim))


Rule = Callable[[Step], Tensor | list[Tensor]]  # one shadow for all results, or one for each
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def rule_for(step: Step) -> Rule:
    if torch.Tag.pointwise in step.operator.tags:
        return pointwise
    if "grouped_mm" in step.name:
        return _grouped_product
    return _RULES.get(step.name, unknown) if step.operator.namespace == "aten" else unknown


def unknown(step: Step) -> Tensor:
    bits = reduce(or_, (shadows.union(step.of(operand)) for operand in step.operands), 0)
    is_long = any(step.shadows.is_long(size) for operand in step.operands for size in operand.shape)
    return scalar(bits | PLACED * is_long)


@_rule("""to_copy clone masked_fill where floor_divide hardswish hardsigmoid hardtanh leaky_relu elu celu softplus mish
gelu silu threshold log_sigmoid_forward prelu_kernel rsub native_dropout bernoulli poisson complex polar lift_fresh_copy
abs eq ne lt le gt ge and or xor iand ior ixor lshift rshift round""")
def pointwise(step: Step) -> Tensor:
    is_drawn = step.name == "bernoulli" and step.operator._schema.is_mutable
    return reduce(or_, map(step.of, step.operands[is_drawn:]), scalar())


@_rule("copy fill")
def _copy(step: Step) -> Tensor:
    return step.of(step.args[1])


@_rule("""zeros ones full scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full zero rand randn
randint rand_like randn_like randint_like uniform exponential random""")
def constant(_step: Step) -> Tensor:
    """The same for each token, or drawn alike."""
    return scalar()


@_rule("normal")
def _normal(step: Step) -> Tensor:
    return scalar() if step.operator._schema.is_mutable else pointwise(step)


@_rule("empty empty_like empty_strided new_empty new_empty_strided")
def unwritten(_step: Step) -> Tensor:
    return scalar(UNWRITTEN)


def _over(step: Step, dims: list[int]) -> list[Tensor]:
    """Each result depends on all that lies along these dimensions of the operands, and may lack them."""
    first, shadow = step.operands[0], pointwise(step)
    whole = along(shadow, dims) | PLACED * any(step.shadows.is_long(first.size(dim)) for dim in dims if first.dim())
    return [whole if result.dim() == whole.dim() else whole.reshape(result.shape) for result in step.results]


@_rule("""sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp norm
linalg_vector_norm median kthvalue mode count_nonzero softmax log_softmax safe_softmax cumsum cumprod cummax cummin
logcumsumexp topk glu fft_r2c fft_c2c fft_c2r""")
def _along_dims(step: Step) -> Tensor | list[Tensor]:
    dim = step.given.get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    return _over(step, dims) if dims else unknown(step)


@_rule("multinomial")
def _along_the_last(step: Step) -> list[Tensor]:
    return _over(step, [-1])


@_rule("native_layer_norm fused_rms_norm")
def _norm(step: Step) -> list[Tensor]:
    return _over(step, list(range(-len(step.args[1]), 0)))


@_rule("native_group_norm")
def _group_norm(step: Step) -> list[Tensor]:
    whole = along(step.of(step.args[0]), range(1, step.args[0].dim()))
    whole = whole | reduce(or_, (shadows.union(step.of(operand)) for operand in step.operands[1:]), 0)
    return [whole, *[whole.view(-1, 1)] * 2]


@_rule("triu tril")
def _triangle(step: Step) -> Tensor:
    shadow: Any = pointwise(step)
    return shadow | PLACED * any(step.is_token_axis(step.args[0], dim) for dim in (-2, -1))


@_rule("mm bmm addmm baddbmm int_mm mv addmv")
def _product(step: Step) -> Tensor:
    *added, left, right = map(step.of, step.operands)
    product = along(left, [-1])[:, 0] | along(right) if right.dim() == 1 else along(left, [-1]) | along(right, [-2])
    return reduce(or_, added, product | PLACED * step.shadows.is_long(left.size(-1)))


def _grouped_product(step: Step) -> Tensor:
    """Each row meets the weight of the group that it was sorted into."""
    rows, weight = step.operands[:2]
    if (rows.dim(), weight.dim()) != (2, 3):
        return unknown(step)
    step.routes = True
    return along(step.of(rows), [1]) | shadows.union(step.of(weight))


@_rule("convolution")
def _convolution(step: Step) -> Tensor:
    image, weight = step.args[:2]
    alone = [
        dim
        for dim in range(2, image.dim())
        if weight.size(dim) == 1 and image.size(dim) == step.output.size(dim) and max(step.given["stride"]) == 1
    ]
    whole = along(step.of(image), [dim for dim in range(1, image.dim()) if dim not in alone])
    return whole | reduce(or_, (shadows.union(step.of(operand)) for operand in step.operands[1:]))


@_rule("cat stack repeat flip roll constant_pad_nd unsafe_view")
def _movement(step: Step) -> Tensor:
    """The operator itself moves the shadows."""
    args = tree_map_only(Tensor, lambda operand: step.of(operand).contiguous(), step.args)
    options = {name: value for name, value in step.kwargs.items() if name != "out"}
    return step.operator.overloadpacket(*args[: 2 if step.name == "constant_pad_nd" else None], **options)


def _on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda index: index.detach().cpu(), value)


def _of_index(shadow: Tensor) -> Tensor:
    """Of an index along the tokens: a number of a row says nothing beyond where it leads, which the rule follows."""
    return shadow.masked_fill(shadow & (ROW | sum(COUNTS)) != 0, 0)


def _picked(step: Step, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """For an operator that indexes this tensor: the flat place of each element picked, and the index's shadow."""
    places = torch.arange(tensor.numel(), device="cpu").view(tensor.shape)
    if "indices" in step.given:
        indices, dims, chosen = step.given["indices"], [], []
        for index in indices:
            width = index.dim() if index is not None and index.dtype == torch.bool else 1
            dims += [index is not None] * width
            if index is not None:
                chosen.append(step.of(index)[index.cpu()] if index.dtype == torch.bool else step.of(index))
        indexed = [dim for dim, is_indexed in enumerate(dims) if is_indexed]
        places, shadow = torch.ops.aten.index(places, _on_host(indices)), reduce(or_, chosen)
        before = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
        step.routes = any(index is not None and index.dtype == torch.bool for index in indices)
    else:
        index, before = step.given["index"], step.given["dim"] % max(1, tensor.dim())
        indexed, shadow = [before], step.of(index)
        if step.name.startswith("index_"):
            places = places.index_select(before, index.cpu())
        else:
            places, before = places.gather(before, index.cpu()), 0
    if any(step.is_token_axis(tensor, dim) for dim in indexed):
        step.routes, shadow = True, _of_index(shadow)
    return places, shadow.reshape((*shadow.shape, *[1] * (places.dim() - before - shadow.dim())))


@_rule("index unsafe_index index_select gather")
def _read(step: Step) -> Tensor:
    source = step.args[0]
    if step.shadows.known(source) is None and source.numel() > 2**20:  # a weight, whose places would fill the memory
        return _from_weight(step)
    places, index = _picked(step, source)
    return step.of(source).flatten()[places] | index


def _from_weight(step: Step) -> Tensor:
    indices = step.given.get("indices") or [step.given["index"]]
    if len(indices) > 1 or step.given.get("dim", 0) != 0 or step.name == "gather" or indices[0].dtype == torch.bool:
        return unknown(step)
    index = step.of(indices[0]) | step.of(step.args[0])[(0,) * step.args[0].dim()]
    return index.reshape((*index.shape, *[1] * (step.args[0].dim() - 1)))


@_rule("embedding")
def _embedding(step: Step) -> Tensor:
    weight, indices = step.args[:2]
    if step.shadows.known(weight) is not None:
        return unknown(step)
    return step.of(indices)[..., None] | step.of(weight)[0, 0]


@_rule("index_put index_put_impl index_add index_copy index_fill scatter scatter_add scatter_reduce")
def _write(step: Step) -> Tensor:
    target = step.args[0]
    source = next((step.given[name] for name in ("values", "source", "src") if name in step.given), None)
    places, index = _picked(step, target)
    written = step.of(source)
    if step.name.startswith("scatter") and source is not None:
        written = written[tuple(map(slice, places.shape))]
    elif written.dim() > places.dim():
        written = written.reshape(written.shape[-places.dim() :])
    shadow = step.of(target).flatten().clone()
    if not (step.given.get("accumulate") or step.given.get("reduce") or step.name.endswith("_add")):
        shadow[places] = 0
    np.bitwise_or.at(shadow.numpy(), places.flatten().numpy(), (written | index).expand(places.shape).flatten().numpy())
    shadow = shadow.view(target.shape)
    return shadow if step.routes else shadow | _passed_over(step, index)


def _passed_over(step: Step, index: Tensor) -> Tensor:
    """Which elements of the target stay as they were depends on the index too."""
    target, dim = step.args[0], step.given.get("dim", 0)
    if step.name.startswith("scatter") and along(index, [dim]).shape == along(step.of(target), [dim]).shape:
        return along(index, [dim])
    return along(index).view(())


@_rule("sort")
def _sort(step: Step) -> Tensor | list[Tensor]:
    keys, dim = step.args[0], step.given["dim"]
    if keys.is_floating_point() or not step.is_token_axis(keys, dim) or shadows.is_mixed(step.of(keys)):
        return _along_dims(step)
    step.routes = True
    return [step.of(keys).gather(dim, step.output[1].cpu()), scalar(ROW)]


@_rule("nonzero")
def _nonzero(step: Step) -> Tensor:
    """Of a tensor without tokens, it tells the host which experts have any."""
    mask, step.routes = step.args[0], True
    if not any(map(step.shadows.is_long, mask.shape)):
        return scalar()
    return scalar(TOKENS if shadows.is_mixed(step.of(mask)) else ROW)
