"""The tensors that have the shape of the whole sequence but hold one shard, and their gradients.

Views, casts and copies are handled below autograd, like those of any deferred tensor. Other per-token functions are
handled above it: they take the shard out, run as ordinary code, and wrap the result, so autograd saves only shards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from autopatch.kernels.deferred import Deferred, aten
from autopatch.parallel import gradients, random, work
from autopatch.parallel.split import Split
from autopatch.patches.whole import functions, layout

_Kind = TypeVar("_Kind", bound="_ShardBacked")
# Whether per-token functions stay on the shard, and whether that includes a product which changes the width.
_keeps_shards: ContextVar[tuple[bool, bool]] = ContextVar("autopatch_keeps_shards", default=(False, False))
_VIEWS = (
    aten.view, aten._unsafe_view, aten.detach, aten.alias, aten.slice, aten.select, aten.t, aten.transpose,
    aten.permute, aten.squeeze, aten.unsqueeze, aten.expand, aten.split, aten.split_with_sizes, aten.unbind,
)  # fmt: skip
_FACTORIES = (
    aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like,
    aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full,
)  # fmt: skip


@contextmanager
def keeping_shards(keeps: bool = True, *, has_heads: bool = False) -> Iterator[None]:
    """Lets per-token functions of a ``Whole`` run on its shard. Elsewhere they gather it, and return plain tensors.

    ``has_heads`` says that a linear layer may be one whose result the script gets. That must be the very tensor that
    the loss reads, or its hooks would not run, so a layer that changes the width then gathers its input.
    """
    token = _keeps_shards.set((keeps, not has_heads))
    try:
        yield
    finally:
        _keeps_shards.reset(token)


@dataclass(eq=False)
class Memory:
    """The shard behind a tensor and all of its views."""

    shard: Tensor
    split: Split
    dim: int
    form: Tensor  # a meta tensor for the whole sequence
    factor: int  # the shard is this many times the values that it stands for
    is_wary: bool = False  # see ``joined``
    fetch: Callable[[Callable[[], Tensor]], Tensor] | None = None  # gets the values, by ``all_gather`` or otherwise

    def all_gather(self) -> Tensor:
        # Not every backend sends complex numbers or booleans.
        if self.shard.is_complex():
            return torch.view_as_complex(self.split.gathered(torch.view_as_real(self.shard), self.dim))
        sent = self.shard.view(torch.uint8) if self.shard.dtype == torch.bool else self.shard
        return self.split.gathered(sent, self.dim).view(self.shard.dtype)

    def build(self) -> Tensor:
        values = self.all_gather() if self.fetch is None else self.fetch(self.all_gather).contiguous()
        if values.stride() != self.form.stride():
            same = values.as_strided(values.shape, self.form.stride())
            values = same if self.form.is_contiguous() else torch.empty_like(same).copy_(values)
        return values if self.factor == 1 else values.div_(self.factor)


class _ShardBacked(Deferred):
    """A deferred tensor with the shape of the whole sequence, which holds only this rank's shard."""

    _memory: Memory | None = None  # None once it is gathered
    sharding: tuple[Split, int] | None = None  # the split and the sequence dimension; None if a view has lost that

    @classmethod
    def of(cls: type[_Kind], shard: Tensor, split: Split, dim: int) -> _Kind:
        dim %= shard.dim()
        shard, form = layout.dense(shard.detach(), split, dim)
        memory = Memory(shard, split, dim, form, len(split.sizes) if cls is WholeGradient else 1)
        tensor = cls(form, shard.device, memory.build)
        tensor._memory, tensor.sharding = memory, (split, dim)
        return tensor

    @classmethod
    def holds(cls, tensor: Tensor, split: Split, dim: int) -> bool:
        """Says whether ``tensor`` is of this class, has not been gathered yet, and is sharded in this way."""
        return isinstance(tensor, cls) and tensor.is_pending and tensor.sharding == (split, dim)

    @property
    def memory(self) -> Memory:
        assert self._memory is not None
        return self._memory

    @property
    def shard(self) -> Tensor:
        """This rank's tokens, outside autograd. The tensor must be pending, and have a ``sharding``."""
        assert self.sharding is not None
        return layout.part_of(self._form, self.sharding[1], self.memory.shard, self.memory.split)

    def _run(self, build: Any) -> None:
        super()._run(build)
        self._memory = None

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Applies views, casts and copies without a gather."""
        if operator.overloadpacket in _VIEWS and operator is not aten.view.dtype:
            forms = operator(self._form, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda form: self._viewed(form, operator), forms)
        if operator.overloadpacket in _FACTORIES:
            unread = self.memory.shard.new_empty(()).expand(self.shape)
            return operator(unread, *args[1:], **kwargs)
        stays = (kwargs.get("device") or self.device) == self.device
        if operator in (aten._to_copy.default, aten.clone.default) and stays and self.sharding:
            shows_strides = self._form.is_contiguous() or min(self.memory.split.sizes) > 1
            return self._like(operator(self.shard, **kwargs), self.sharding[1]) if shows_strides else None
        return None

    def _viewed(self: _Kind, form: Tensor, operator: Any) -> _Kind:
        memory, place = self.memory, (form.shape, form.stride(), form.storage_offset())
        with self._mode_for(operator):
            view = self.derived(form, aten.as_strided.default, (self, *place), {})
        dim = layout.token_dim(form, memory.split.total, memory.form.stride(memory.dim)) if form.numel() else None
        view._memory, view.sharding = memory, None if dim is None else (memory.split, dim)
        return view

    def _like(self: _Kind, shard: Tensor, dim: int) -> _Kind:
        result = self.of(shard, self.memory.split, dim)
        result.memory.is_wary = self.memory.is_wary
        return result

    def __coerce_same_metadata_as_tangent__(self, _metadata: Any, expected_type: Any = None) -> Tensor | None:
        return self.resolved() if expected_type in (None, Tensor) else None  # for the backward of a compiled graph


class Whole(_ShardBacked):
    """A tensor of the forward pass. Reading it is a collective, so it must be gathered before the script gets it."""

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Also applies ``self[..., :n] = other``, if the other is sharded alike."""
        is_copy = operator is aten.copy_.default and self.sharding and Whole.holds(args[1], *self.sharding)
        if is_copy and args[1].dim() == self.dim() and self.memory.fetch is None:
            self.shard.copy_(args[1].shard)
            torch.autograd.graph.increment_version(self.memory.shard)  # which nothing does below autograd
            return self
        return super().defer(operator, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            may_keep = not torch.compiler.is_compiling() and _keeps_shards.get()[0]
            result = _on_shards(function, args, kwargs or {}) if may_keep else None
            return function(*args, **kwargs or {}) if result is None else result


class WholeGradient(_ShardBacked):
    """The gradient of a ``Whole``. As ``split`` explains, its shard is the group's size times the true gradient."""

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Also applies what autograd does to add gradients and to undo views. All of that is linear."""
        if operator is aten.slice_backward.default and tuple(args[1]) == self.shape:
            return self._viewed(self._form, aten.alias.default)
        if self.sharding is None:
            return super().defer(operator, args, kwargs)
        split, dim = self.sharding
        if operator in (aten.slice_backward.default, aten.select_backward.default):
            sizes, along = list(args[1]), args[2] % len(args[1])
            dim += len(sizes) > self.dim() and along <= dim
            sizes[dim] = len(split.own)
            return None if along == dim else self._like(operator(self.shard, sizes, *args[2:]), dim)
        if operator is aten.sum.dim_IntList and args[1]:
            summed, keeps_dims = {each % self.dim() for each in args[1]}, any(args[2:3])
            left = dim - (0 if keeps_dims else sum(each < dim for each in summed))
            return None if dim in summed else self._like(operator(self.shard, *args[1:], **kwargs), left)
        if operator is aten.add.Tensor or (operator is aten.cat.default and (*args, 0)[1] % self.dim() != dim):
            parts = args[0] if operator is aten.cat.default else args
            if all(WholeGradient.holds(part, split, dim) and part.dim() == self.dim() for part in parts):
                return self._like(operator(*tree_map_only(WholeGradient, lambda x: x.shard, args), **kwargs), dim)
        return super().defer(operator, args, kwargs)


def _own_gradient(gradient: Any, split: Split, dim: int) -> Tensor:
    own: Tensor = gradient.shard if WholeGradient.holds(gradient, split, dim) else split.reduced(gradient, dim)
    return own


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, split: Split, dim: int, is_wary: bool) -> Tensor:
        whole = Whole.of(shard, split, dim)
        ctx.sharding, whole.memory.is_wary = whole.sharding, is_wary
        return whole

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Any) -> tuple[Tensor | None, ...]:
        return _own_gradient(grad_output, *ctx.sharding), None, None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Whole) -> Tensor:
        ctx.sharding = whole.sharding
        return whole.shard.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return WholeGradient.of(grad_output, *ctx.sharding)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Whole, shard: Tensor) -> Tensor:
        ctx.sharding = whole.sharding
        ctx.mark_dirty(whole)
        whole.shard.copy_(shard)
        return whole

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Any) -> tuple[Tensor | None, ...]:
        return None, _own_gradient(grad_output, *ctx.sharding)


def is_sharded(tensor: object) -> TypeGuard[Whole]:
    """Says whether this is a ``Whole`` that has not been gathered, and has a sequence dimension."""
    return isinstance(tensor, Whole) and tensor.is_pending and tensor.sharding is not None


def is_stored(tensor: Tensor) -> bool:
    """Says whether a tensor is a parameter or a view of one, and so not the result of a computation."""
    return (tensor if tensor._base is None else tensor._base).is_leaf


def _on_shards(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Runs a per-token function on this rank's tokens. Returns None, with nothing done, for any other call."""
    if getattr(function, "__name__", "") == "__get__":  # such as ``shape``
        return None
    operands = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
    lead = next(filter(is_sharded, operands), None)
    if lead is None or lead.sharding is None:
        return None
    split, dim = lead.sharding[0], lead.sharding[1] - lead.dim()
    if function in (Tensor.masked_scatter, torch.masked_scatter) and len(args) == 3 and args[0] is lead and dim == -2:
        return _rows_replaced(*args)
    plan = functions.plan(function, args, kwargs, lead, dim)
    # A shard of one token does not show the strides that the result would have.
    if plan is None or min(split.sizes) < 2 or (plan.projects and not _keeps_shards.get()[1]):
        return None
    lengths = {id(x): x.size(dim) for x in plan.aligned if x.dim() >= -dim}
    is_wary = any(is_sharded(x) and x.memory.is_wary for x in operands)

    def is_fit(operand: Tensor) -> bool:
        if type(operand) not in (Tensor, nn.Parameter, Whole) or operand.layout != torch.strided or operand.is_nested:
            return False
        if is_sharded(operand):
            return id(operand) in lengths and Whole.holds(operand, split, operand.dim() + dim)
        is_trained = operand.requires_grad and torch.is_grad_enabled()
        is_doubtful = is_trained and (operand.device != lead.device or (is_wary and not is_stored(operand)))
        return lengths.get(id(operand), 1) in (1, split.total) and not is_doubtful

    def own_part(operand: Tensor) -> Tensor:
        if lengths.get(id(operand)) == split.total:
            return shard_of(operand, split, operand.dim() + dim)
        return gradients.replicated(gathered(operand), split.group)

    # Autograd differentiates a write to a view through the whole of its base.
    may_write = args[0] is lead and not (lead._is_view() or lead.memory.fetch or (lead.is_leaf and lead.requires_grad))
    if not all(map(is_fit, operands)) or (plan.writes and not may_write):
        return None
    parts = {key: own_part(operand) for key, operand in {id(x): x for x in operands}.items()}
    own_args, own_kwargs = tree_map_only(Tensor, lambda operand: parts[id(operand)], (args, kwargs))
    with work.on_shards(len(split.sizes)), random.per_rank(split.rank, lead.device) if plan.draws else nullcontext():
        result = function(*((own_args[0].clone(), *own_args[1:]) if plan.writes else own_args), **own_kwargs)
    if plan.writes:
        return _Overwrite.apply(lead, result)  # type: ignore[no-any-return, no-untyped-call]
    if result is parts[id(lead)]:  # as from dropout in evaluation
        return lead
    return joined(result, split, dim, is_wary=is_wary) if isinstance(result, Tensor) else None


def _rows_replaced(whole: Whole, mask: Tensor, source: Tensor) -> Tensor | None:
    """Runs a ``masked_scatter`` whose mask picks whole tokens, by which a model puts in its images' features."""
    width = whole.size(-1)
    picks_tokens = mask.shape[:-1] == whole.shape[:-1] and (mask.size(-1) == 1 or mask.stride(-1) == 0)
    fits = (mask.dtype, source.dtype) == (torch.bool, whole.dtype) and source.numel() and source.numel() % width == 0
    if type(mask) is not Tensor or type(source) is not Tensor or not (picks_tokens and fits) or whole.sharding is None:
        return None
    if whole.memory.is_wary and source.requires_grad:
        return None
    (split, dim), mask = whole.sharding, mask[..., :1]
    rows = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape[:-1])
    table = gradients.replicated(source.reshape(-1, width), split.group)
    features = torch.embedding(table, shard_of(rows, split, dim))
    shard = torch.where(shard_of(mask, split, dim), features, shard_of(whole, split, dim))
    return joined(shard, split, dim, is_wary=whole.memory.is_wary)


def known(values: Tensor, split: Split, dim: int) -> Tensor:
    """Wraps values that every rank has, and that need no gradient, as a ``Whole`` that is read with no collective."""
    whole = Whole.of(shard_of(values, split, dim).clone(), split, dim)
    whole.memory.fetch = lambda _all_gather: values.clone()
    return whole


def joined(shard: Tensor, split: Split, dim: int, *, is_wary: bool = False) -> Tensor:
    """Wraps this rank's shard as a ``Whole``, without communication.

    ``is_wary`` says that the ranks may have computed different values for a plain tensor. The ``Whole`` is then
    gathered to meet one that needs a gradient, as that gradient would not fit the other ranks' values.
    """
    return _Join.apply(shard, split, dim, is_wary)  # type: ignore[no-any-return, no-untyped-call]


def differs(whole: Tensor, split: Split) -> bool:
    """Says whether the ranks hold different values, by comparing checksums. It is a collective."""
    if isinstance(whole, Whole) and whole.is_pending:
        return False
    checksum = whole.detach().flatten(0, -2).sum(-1, dtype=torch.float32).abs().cumsum(0).sum()
    checksums = Split(split.group, (1,) * len(split.sizes)).gathered(checksum[None], 0)
    return bool((checksums != checksums[0]).any())


def shard_of(whole: Tensor, split: Split, dim: int, is_own: bool = False) -> Tensor:
    """Returns this rank's shard of a tensor along ``dim``.

    Backward gathers the gradients of all shards, unless ``is_own``: then each rank has computed other values, which the
    gradients of the other ranks do not fit.
    """
    if Whole.holds(whole, split, dim):
        return _Take.apply(whole)  # type: ignore[no-any-return, no-untyped-call]
    whole = gathered(whole)
    if whole.requires_grad and torch.is_grad_enabled() and not is_own:
        return split.scatter(whole, dim)
    return whole.narrow(dim, split.own.start, len(split.own)).contiguous()


def gathered(tensor: Tensor) -> Tensor:
    """Returns a ``Whole`` as a plain tensor, which is a collective, and any other tensor as it is."""
    return tensor.plain() if isinstance(tensor, Whole) else tensor
