"""Deferred logits, which let a model's own ``F.cross_entropy`` call run as a fused, chunked kernel.

A deferred tensor is computed only when an operator needs its values. ``Logits`` also record what is done to them after
the output layer, so that the loss can replay it on one chunk of tokens at a time:

    logits = linear(hidden_states, weight)           # [batch, seq, vocab_size], not computed
    logits = (logits.float() / 30).tanh() * 30       # recorded as elementwise steps
    logits = logits[:, :-1].reshape(-1, vocab_size)  # recorded as the token that each row belongs to
    F.cross_entropy(logits, labels).backward()       # runs in chunks

Backward uses the same trick. The loss returns a deferred ``_Gradient``, which autograd passes back through those
operators. If it reaches the output layer still pending and otherwise unchanged, the layer returns the gradients from
the chunked kernel. If not, say because a hook read or scaled it, it is computed in full and the layer runs an ordinary
backward.

A script may also split its logits and take a loss of each piece. Autograd then concatenates or adds the pieces'
gradients, which stay pending too, and the output layer computes them all in one pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from autopatch.kernels import devices
from autopatch.kernels.deferred import Deferred, aten, shaped
from autopatch.kernels.gradients import TensorFunction, gradients_of, may_overwrite, needs_formula
from autopatch.kernels.loss import chunks, loans, saving
from autopatch.kernels.loss.shards import Shard

if TYPE_CHECKING:
    from torch._ops import OpOverload

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.squeeze.dim, aten.unsqueeze.default)
_TRANSPOSES = (aten.transpose.int, aten.permute.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


class Share(NamedTuple):
    """Describes this rank's part of a loss that is split over a context-parallel group.

    All ranks have the same deferred logits and labels, and each computes the loss of its local tokens only.
    """

    hidden_states: Tensor  # [local tokens, hidden_size]
    rows: Tensor  # for each token of the full batch, its row in ``hidden_states``, or -1 if another rank has it
    group_size: int
    all_reduce: Callable[[Tensor], Tensor]  # sums over the group, differentiably
    full_gradient: Callable[[Tensor], Tensor]  # turns the gradient of the local hidden states into that of all


@dataclass
class Usage:
    """Records what became of some deferred logits. It holds no tensor, so it may outlive them."""

    was_fused: bool = False
    was_built: bool = False
    was_not_worth_it: bool = False  # whether a loss was left to torch because of ``Origin.may_recompute``
    was_guess_wrong: bool = False  # whether the gradient of a per-token loss was no multiple of the guess
    on_first_use: Callable[[Usage], None] | None = None

    def note(self, *, was_fused: bool) -> None:
        """Records a fused loss, or else that the logits were computed."""
        self.was_fused, self.was_built = self.was_fused or was_fused, self.was_built or not was_fused
        listener, self.on_first_use = self.on_first_use, None
        if listener is not None:
            listener(self)


@dataclass
class Origin:
    """Records the call of the output layer that some deferred logits come from."""

    hidden_states: Tensor  # in its original shape; ``head`` has it as [tokens, hidden_size]
    head: chunks.Head
    needs_gradient: list[bool]  # for hidden_states, weight and bias
    loan: loans.Loan | None  # if ``head.weight`` is the output layer's own memory
    is_cast: bool  # whether ``head.weight`` is autocast's copy
    usage: Usage = field(default_factory=Usage)
    is_out: bool = False  # whether the script has these logits, and may keep them
    may_recompute: bool = True  # whether to fuse a loss whose backward must compute the logits a second time
    hooks: object = field(default_factory=saving.hooks)
    share: Share | None = None
    # For --check: given the model's function from logits to loss, says whether the fused loss may be used.
    approves: Callable[[Origin, Callable[[Tensor], Tensor]], bool] | None = None
    compute: Callable[..., tuple[Tensor, list[Tensor | None]]] = chunks.losses_and_gradients

    def build(self, shape: tuple[int, ...]) -> Tensor:
        self.verify()
        self.usage.note(was_fused=False)
        return self.head.logits(self.head.hidden_states).view(shape)

    def verify(self, *, thoroughly: bool = True) -> None:
        """Raises unless ``head.weight`` still has the values of the forward pass."""
        if self.loan is not None:
            self.loan.verify(thoroughly=thoroughly)

    def task(self, steps: Sequence[_Step], rows: Tensor, targets: Tensor, smoothing: float) -> chunks.Task:
        if len(steps) == 1 and steps[0].kwargs.get("dtype") == torch.float32 and self.head.weight.itemsize < 4:
            steps = ()  # the usual ``.float()``, which the softmax does anyway
        return chunks.Task(self.head, steps, rows, targets, smoothing, is_cast=self.is_cast)


@dataclass(frozen=True)
class _Step:
    """One operator on the logits. The same call on two pieces of them gives equal steps."""

    operator: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, logits: Tensor) -> Tensor:
        return cast("Tensor", self.operator(logits, *self.args, **self.kwargs))


class _Recipe(NamedTuple):
    """Records what has been done to the logits since the output layer."""

    rows: Tensor  # shaped like the logits, with a size of 1 for the vocabulary: the token that each row belongs to
    steps: tuple[_Step, ...] = ()  # the elementwise operators: casts, scalings and tanh
    history: tuple[_Step, ...] = ()  # all operators, including reshapes and slices
    is_piece: bool = False  # whether they were split, so that more losses are likely to follow


def linear(hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, *, borrow: bool | None = None) -> Logits:
    """Returns ``F.linear(hidden_states, weight, bias)`` as deferred logits, [..., vocab_size].

    The logits may be read after the operands have changed, so they hold copies. With ``borrow``, the weight is copied
    only when that proves necessary (see ``loans``). By default it is borrowed if a backward pass can follow.
    """
    operands = hidden_states, weight, bias
    needed = [part is not None and part.requires_grad and torch.is_grad_enabled() for part in operands]
    is_cast = devices.matmul_dtype(weight) != weight.dtype
    is_borrowed = (any(needed) if borrow is None else borrow) and not is_cast and loans.is_possible(weight)
    loan = loans.Loan(weight) if is_borrowed else None
    own = _snapshot(hidden_states), weight if loan else _snapshot(weight), None if bias is None else _snapshot(bias)
    values, own_bias = own[0].detach(), None if own[2] is None else own[2].detach()
    head = chunks.Head(values.view(-1, values.size(-1)), loan.values if loan else own[1].detach(), own_bias)
    logits = _Projection.apply(*own, weight if is_cast else None, Origin(values, head, needed, loan, is_cast))
    return cast("Logits", logits)


def _snapshot(operand: Tensor) -> Tensor:
    if isinstance(operand, Deferred):  # no optimizer changes it, and a copy would double its memory
        return operand.to(devices.matmul_dtype(operand)).contiguous()
    return operand.to(devices.matmul_dtype(operand), memory_format=torch.contiguous_format, copy=True)


def _like(form: Tensor, dtype: torch.dtype | None = None, memory_format: Any = None) -> Tensor:
    """Returns ``empty_like`` of a meta tensor. torch's own runs in Python, so the common cases are done here."""
    if memory_format == torch.contiguous_format:
        return shaped(*form.shape, dtype=dtype or form.dtype)
    if memory_format in (None, torch.preserve_format) and form.is_contiguous():
        return torch.empty_strided(form.shape, form.stride(), dtype=dtype or form.dtype, device="meta")
    return torch.empty_like(form, dtype=dtype, memory_format=memory_format or torch.preserve_format)


def _pointwise(source: Deferred, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns a meta tensor for the result of a cast or of a scaling by a Python number, and None otherwise."""
    form = source._form
    if operator in _SCALINGS and isinstance(args[1], int | float):
        return _like(form)
    dtype = kwargs.get("dtype") or form.dtype
    stays = (kwargs.get("device") or source.device) == source.device and not kwargs.get("pin_memory")
    if operator is aten._to_copy.default and stays and dtype.is_floating_point:
        return _like(form, dtype=dtype, memory_format=kwargs.get("memory_format"))
    return None


class Logits(Deferred):
    """Deferred logits. They stay pending through reshapes, transposes, slices of tokens, casts, scalings and tanh."""

    _source: Origin | None = None
    _recipe: _Recipe | None = None  # None once they are detached
    _vocabulary_dim = -1  # counted from the end

    @property
    def origin(self) -> Origin:
        assert self._source is not None
        return self._source

    @property
    def replay(self) -> Callable[[Tensor], Tensor]:
        """A function that does to an output layer's result what has been done to these logits."""
        assert self._recipe is not None
        return partial(reduce, lambda logits, step: step(logits), self._recipe.history)

    def _run(self, build: Callable[[], Tensor]) -> None:
        super()._run(build)
        self._recipe = self._source = None  # they hold the output layer's weight

    def defer(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        recipe, form, rest, source, dim = self._recipe, self._form, args[1:], self._source, self._vocabulary_dim
        may_be_kept = source and source.is_out and not (operator.is_view or (recipe and recipe.is_piece))
        if source and may_be_kept and 2 * form.numel() < source.head.weight.numel():
            return None  # compute a small copy now, or it would keep the much larger weight alive
        step = _Step(operator, tuple(rest), kwargs)

        if operator in _SPLITS:
            return self._pieces(step(form), rest[1] if rest[1:] else 0)
        if operator in _TRANSPOSES:
            result = step(form)
            marked = shaped(*(1 + (index == dim) for index in range(-form.dim(), 0)), dtype=form.dtype)
            dim = step(marked).shape.index(2) - form.dim()
            recipe = recipe and recipe._replace(rows=step(recipe.rows))
        elif operator in _RESHAPES or operator is aten.slice.Tensor or operator is aten.alias.default:
            result = step(form)
            if (dim != -1 and operator in _RESHAPES) or not result.dim() or result.size(dim) != form.size(dim):
                return None
            if recipe is not None and operator in _RESHAPES:
                recipe = recipe._replace(rows=recipe.rows.reshape(*result.shape[:-1], 1))
            elif recipe is not None and result.shape != form.shape:  # a slice of the tokens, which ``rows`` has too
                recipe = recipe._replace(rows=step(recipe.rows))
        elif operator is aten.clone.default:
            result = _like(form, **kwargs)
        elif operator is aten.detach.default:
            # DeepSpeed passes each module's output through an autograd Function that returns it detached.
            result, recipe = form, recipe if _is_inside_function() else None
        else:
            pointwise = _like(form) if operator is aten.tanh.default else _pointwise(self, operator, args, kwargs)
            if pointwise is None:
                return None
            result = pointwise
            if source and any(source.needs_gradient) and _is_inside_function():
                recipe = None  # that Function's backward need not be this step's derivative
            recipe = recipe and recipe._replace(steps=(*recipe.steps, _for_any_layout(step)))
        derived = self.derived(result, operator, args, kwargs)
        derived._recipe, derived._source = recipe and recipe._replace(history=(*recipe.history, step)), source
        derived._vocabulary_dim = dim
        return derived

    def _pieces(self, forms: Iterable[Tensor], dim: int) -> list[Logits] | None:
        """Returns the pieces of a split along a dimension of tokens, as pending slices."""
        if (dim - self._vocabulary_dim) % self.dim() == 0:
            return None
        edges = pairwise([0, *accumulate(form.size(dim) for form in forms)])
        pieces: list[Logits] = [self.defer(aten.slice.Tensor, (self, dim, *edge), {}) for edge in edges]
        for piece in pieces:
            piece._recipe = piece._recipe and piece._recipe._replace(is_piece=len(pieces) > 1)
        return pieces

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            loss = _fused(*args, **kwargs or {}) if function is F.cross_entropy else None
            return function(*args, **kwargs or {}) if loss is None else loss


def _is_inside_function() -> bool:
    """Says whether the ``forward`` of an autograd Function is running, which turns off forward-mode gradients."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _for_any_layout(step: _Step) -> _Step:
    """Drops a cast's memory format, which may not suit the [tokens, vocab_size] chunks that the step will get."""
    return replace(step, kwargs={name: value for name, value in step.kwargs.items() if name != "memory_format"})


def _fused(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """Computes ``F.cross_entropy`` in chunks, or returns None to leave an unsupported or invalid call to torch."""
    if not can_fuse(logits) or logits.dim() + logits._vocabulary_dim != 1:
        return None
    assert logits._recipe is not None
    origin, replay = logits.origin, logits.replay
    tokens = (len(logits), *logits.shape[2:])
    has_classes = type(target) is Tensor and target.dtype == torch.int64 and target.shape == tokens
    is_plain = all(value is None for value in others.values()) and reduction in ("mean", "sum", "none")
    if not (has_classes and is_plain and 0 <= label_smoothing <= 1 and target.device == logits.device):
        return None

    flat = logits if logits.dim() == 2 else logits.movedim(1, -1).flatten(0, -2)
    if not (isinstance(flat, Logits) and flat.is_pending):
        return None
    is_one_of_many = origin.share is None and (logits._recipe.is_piece or origin.usage.was_fused)
    # The gradients are computed during forward, but not in float16, where loss scaling must come before rounding.
    recomputes = is_one_of_many or reduction == "none" or torch.float16 in (logits.dtype, origin.head.weight.dtype)
    needs_gradient = torch.is_grad_enabled() and logits.requires_grad
    if needs_gradient and recomputes and not origin.may_recompute:
        origin.usage.was_not_worth_it = True
        return None
    origin.verify(thoroughly=origin.is_out and not origin.usage.was_fused)
    arguments = flat, target.flatten(), ignore_index, reduction, label_smoothing
    loss = _one_of_many(*arguments) if is_one_of_many else _only_loss(*arguments, needs_gradient and not recomputes)
    if loss is None:
        return None

    def loss_from_logits(logits: Tensor) -> Tensor:
        return F.cross_entropy(
            replay(logits), target, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )

    if origin.share is not None:
        loss = origin.share.all_reduce(loss)
    elif origin.approves and not origin.approves(origin, loss_from_logits):
        return None
    origin.usage.note(was_fused=True)
    if reduction == "none" and logits.dim() > 2:
        loss = loss.view(tokens)
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


def _only_loss(
    logits: Logits, target: Tensor, ignore_index: int, reduction: str, smoothing: float, precompute: bool
) -> Tensor | None:
    """Returns the loss of [tokens, vocab_size] logits, or None if a label is invalid. It skips the ignored tokens."""
    assert logits._recipe is not None
    labelled = (target != ignore_index).nonzero()[:, 0]
    targets = target[labelled]
    if ((targets < 0) | (targets >= logits.size(1))).any():
        return None

    origin, share = logits.origin, logits.origin.share
    head, rows, all_labelled = origin.head, logits._recipe.rows[labelled, 0], (labelled, targets)
    if share is not None:
        local = (share.rows[rows] >= 0).nonzero()[:, 0]
        head, rows, labelled, targets = (
            head._replace(hidden_states=share.hidden_states),
            share.rows[rows[local]],
            labelled[local],
            targets[local],
        )
    task = origin.task(logits._recipe.steps, rows, targets, smoothing)._replace(head=head)
    loss = _Loss(origin, task, labelled, all_labelled, share)
    return _CrossEntropy.apply(_own_copy(logits), loss, reduction, precompute)


def _one_of_many(logits: Logits, target: Tensor, ignore_index: int, reduction: str, smoothing: float) -> Tensor | None:
    """Returns the loss of one piece of the logits. There may be hundreds of pieces.

    So it keeps no gradient of the weight, and makes no host sync: an ignored token is computed, and then zeroed.
    """
    assert logits._recipe is not None
    is_ignored = target == ignore_index
    targets, every_row = target.masked_fill(is_ignored, 0), torch.arange(len(target), device=target.device)
    if target.is_cpu and ((targets < 0) | (targets >= logits.size(1))).any():  # elsewhere, the kernel's gather raises
        return None
    task = logits.origin.task(logits._recipe.steps, logits._recipe.rows[:, 0], targets, smoothing)
    loss = _Loss(logits.origin, task, every_row, (every_row, targets))
    losses = _CrossEntropy.apply(_own_copy(logits), loss, "none", False).masked_fill(is_ignored, 0)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / (~is_ignored).sum()


def can_fuse(logits: object) -> TypeGuard[Logits]:
    """Says whether these are deferred logits that a loss can take in chunks."""
    if not (isinstance(logits, Logits) and logits.is_pending and logits._recipe is not None):
        return False
    # A checkpoint around the loss alone must recompute it the same way, but may by then find the logits computed.
    return saving.hooks() == logits.origin.hooks and may_overwrite()


def sharded_cross_entropy(
    logits: Logits,
    target: Tensor,
    first: int,
    gather: Callable[[Tensor], Tensor],
    guess: Tensor | None = None,
    precompute: bool = False,
) -> Tensor:
    """Returns each token's float32 loss, where ``logits`` are [..., this rank's classes], and ``can_fuse`` holds.

    ``first`` and ``gather`` are as in ``Shard``. The losses may get any gradient, and ``guess`` is what it is expected
    to be a multiple of. With ``precompute``, forward computes the gradients for the guess, so that backward need only
    scale them if it is right.
    """
    origin, flat, targets = logits.origin, logits.flatten(0, -2), target.flatten()
    assert isinstance(flat, Logits) and flat._recipe is not None
    origin.verify(thoroughly=False)
    every_row = torch.arange(len(targets), device=targets.device)
    shard = Shard(first, gather, torch.empty(len(targets), 2, dtype=torch.float32, device=targets.device))
    task = origin.task(flat._recipe.steps, flat._recipe.rows[:, 0], targets, 0.0)._replace(shard=shard)
    loss = _Loss(origin, task, every_row, (every_row, targets))
    # In float16, loss scaling must come before rounding.
    if guess is not None and torch.float16 not in (logits.dtype, origin.head.weight.dtype):
        loss.guess = guess.detach().to(torch.float32, copy=True).flatten()
    precompute = precompute and loss.guess is not None and torch.is_grad_enabled() and logits.requires_grad
    losses = _CrossEntropy.apply(_own_copy(flat), loss, "none", precompute)
    shard.is_known = True
    origin.usage.note(was_fused=True)
    return losses.view(target.shape)


def _own_copy(logits: Logits) -> Tensor:
    """Returns a pending copy for the loss to save, since the script may go on to overwrite its logits."""
    origin = logits.origin
    was_out, origin.is_out = origin.is_out, False
    try:
        return logits.clone()
    finally:
        origin.is_out = was_out


class _Gradient(Deferred):
    """The deferred gradient of the logits, which stays pending on its way back to the output layer."""

    origin: Origin
    losses: list[tuple[_Loss, Tensor]]  # the losses whose gradients it sums, each with its grad_output
    steps_to_undo: int  # elementwise steps and transposes left; not 0 at the output layer if a hook has added one

    def defer(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        form, undone, parts = self._form, 0, [self]
        if operator in _RESHAPES or operator in (aten.detach.default, aten.alias.default):
            result = operator(form, *args[1:])
        elif operator in _TRANSPOSES:
            result, undone = operator(form, *args[1:]), 1
        elif operator is aten.clone.default:
            result = _like(form, **kwargs)
        elif operator is aten.slice_backward.default:
            result = shaped(*args[1], dtype=form.dtype)
        elif operator is aten.tanh_backward.default and form.is_contiguous():
            result, undone = _like(form), 1
        elif operator in (aten.cat.default, aten.add.Tensor):
            parts = list(args[0] if operator is aten.cat.default else args)
            if kwargs or not all(map(self._can_join, parts)):
                return None
            result = operator(*tree_map_only(_Gradient, lambda part: part._form, args))
        else:
            result, undone = _pointwise(self, operator, args, kwargs), 1
        if result is None:
            return None
        derived = self.derived(result, operator, args, kwargs)
        derived.origin, derived.losses = self.origin, [loss for part in parts for loss in part.losses]
        derived.steps_to_undo = self.steps_to_undo - undone
        return derived

    def _can_join(self, other: Any) -> bool:
        return (
            isinstance(other, _Gradient)
            and other.is_pending
            and other.origin is self.origin
            and (other.dtype, other.steps_to_undo) == (self.dtype, self.steps_to_undo)
            and all(loss.share is None for loss, _ in other.losses)
        )

    def head_gradients(self) -> list[Tensor | None]:
        """Returns the gradients of the output layer's hidden_states, weight and bias."""
        passes = iter(_joined(self.losses))
        total = _Loss.head_gradients(*next(passes))
        for loss, grad_output in passes:
            for gradient, more in zip(total, loss.head_gradients(grad_output), strict=True):
                if gradient is not None and more is not None:
                    gradient.add_(more)
        return total


def _joined(losses: list[tuple[_Loss, Tensor]]) -> Iterator[tuple[_Loss, Tensor]]:
    """Joins neighbouring losses that differ only in their tokens, so that the kernel takes them in one pass."""

    def kind(entry: tuple[_Loss, Tensor]) -> object:
        loss = entry[0]
        can_join = loss.precomputed is None and loss.task.shard is None
        return (loss.task.steps, loss.task.label_smoothing) if can_join else object()

    for _, group in groupby(losses, kind):
        (first, grad_output), *others = entries = list(group)
        if others:
            tasks = [loss.task for loss, _ in entries]
            rows, targets = torch.cat([task.rows for task in tasks]), torch.cat([task.targets for task in tasks])
            grad_output = torch.cat([grad.expand(len(loss.task.rows)) for loss, grad in entries])
            first = replace(first, task=first.task._replace(rows=rows, targets=targets))
        yield first, grad_output


class _Projection(TensorFunction):
    """The output layer. Forward returns deferred logits; backward takes a pending ``_Gradient`` or any other.

    Under autocast, the kernel's float32 gradient goes straight to ``uncast_weight``, which saves two copies of it.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, uncast_weight: object, origin: Origin
    ) -> Logits:
        shape = (*hidden_states.shape[:-1], len(weight))
        ctx.save_for_backward(hidden_states, weight)
        ctx.origin = id(origin)  # only the id: the node outlives backward, and must not keep the operands
        logits = Logits(shaped(*shape, dtype=weight.dtype), weight.device, partial(origin.build, shape))
        rows = torch.arange(len(origin.head.hidden_states), device=hidden_states.device).view(*shape[:-1], 1)
        logits._source, logits._recipe = origin, _Recipe(rows)
        return logits

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        loans.end_after_backward()
        if (
            isinstance(grad_output, _Gradient)
            and id(grad_output.origin) == ctx.origin
            and grad_output.is_pending
            and grad_output.steps_to_undo == 0
        ):
            grad_hidden_states, grad_weight, grad_bias = grad_output.head_gradients()
            if grad_output.origin.is_cast:
                return grad_hidden_states, None, grad_bias, grad_weight, None
            return grad_hidden_states, grad_weight, grad_bias, None, None
        hidden_states, weight = ctx.saved_tensors
        grad_output = grad_output.reshape(-1, len(weight))
        needed = ctx.needs_input_grad
        return (
            (grad_output @ weight).view(hidden_states.shape) if needed[0] else None,
            grad_output.t() @ hidden_states.reshape(len(grad_output), -1) if needed[1] else None,
            grad_output.sum(0) if needed[2] else None,
            None,
            None,
        )


@dataclass
class _Loss:
    """Holds what the backward of one fused cross-entropy needs."""

    origin: Origin
    task: chunks.Task
    labelled: Tensor  # the rows of the logits that have a label and belong to this rank
    all_labelled: tuple[Tensor, Tensor]  # the labelled rows of all ranks, and their labels
    share: Share | None = None
    guess: Tensor | None = None  # for a loss per token, what its grad_output is expected to be a multiple of
    # The gradients for a grad_output of 1, or of ``guess``, if forward has computed them.
    precomputed: list[Tensor | None] | None = None

    def head_gradients(self, grad_output: Tensor) -> list[Tensor | None]:
        """Returns the gradients of the output layer's hidden_states, weight and bias."""
        gradients, self.precomputed = self.precomputed, None
        factor = None if gradients is None else grad_output
        if self.guess is not None:
            factor = _factor(grad_output, self.guess)
            self.origin.usage.was_guess_wrong = factor is None
        if gradients is None or factor is None:
            del gradients  # before the new ones are allocated
            self.origin.verify()
            # A right guess is used even now, so that the bits do not depend on whether forward has precomputed.
            per_token = grad_output.expand(len(self.task.rows)) if factor is None else self.guess
            gradients = self.origin.compute(self.task, self.origin.needs_gradient, per_token)[1]
        if factor is not None:
            gradients = [None if part is None else chunks.scale_in_place(part, factor) for part in gradients]
        if (grad_hidden_states := gradients[0]) is not None:
            gradients[0] = (
                self.share.full_gradient(grad_hidden_states)
                if self.share
                else grad_hidden_states.view(self.origin.hidden_states.shape)
            )
        return gradients

    def logits_gradient(self, logits: Tensor, grad_output: Tensor) -> Tensor:
        """Returns the full gradient of the logits, [tokens, vocab_size], including the tokens of other ranks."""
        labelled, targets = self.all_labelled
        scores = logits[labelled].to(grad_output.dtype)
        softmax = chunks.Softmax.of(self.task._replace(targets=targets), scores, slice(None))
        per_token = (grad_output[labelled] if grad_output.dim() else grad_output) / (
            self.share.group_size if self.share else 1
        )
        gradient = chunks.gradient_in_place(softmax, per_token.reshape(-1, 1)).to(logits.dtype)
        return gradient.new_zeros(logits.shape).index_copy_(0, labelled, gradient)


def _factor(grad_output: Tensor, guess: Tensor) -> Tensor | None:
    """Returns the scalar by which ``guess`` gives ``grad_output``, or None if there is none. It is a host sync."""
    place = guess.abs().argmax(0, keepdim=True)
    factor = (grad_output.gather(0, place) / guess.gather(0, place))[0]
    return factor if ((guess * factor - grad_output).abs() <= 3e-7 * grad_output.abs()).all() else None


class _CrossEntropy(TensorFunction):
    """Cross-entropy on deferred logits, computed in chunks.

    For a scalar loss, ``grad_output`` only scales the gradients. With ``precompute``, forward therefore computes them
    while it has each chunk's logits, and backward need not compute the logits again.
    """

    @staticmethod
    def forward(ctx: Any, logits: Logits, loss: _Loss, reduction: str, precompute: bool) -> Tensor:
        origin, task = loss.origin, loss.task
        losses, gradients = origin.compute(task, origin.needs_gradient if precompute else [False] * 3, loss.guess)
        ctx.save_for_backward(logits)
        ctx.loss, loss.precomputed = loss, gradients if precompute else None
        recipe = logits._recipe
        assert recipe is not None
        ctx.steps_to_undo = len(recipe.steps) + sum(step.operator in _TRANSPOSES for step in recipe.history)
        ctx.reduction, count = reduction, len(loss.all_labelled[0])
        if reduction == "none":
            return losses.new_zeros(len(logits)).index_copy_(0, loss.labelled, losses)
        return losses.sum() if reduction == "sum" else losses.sum() / (count or math.nan)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (logits,), loss = ctx.saved_tensors, ctx.loss
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.loss  # a script may keep its losses for a whole epoch
        grad_all = grad_output / max(1, len(loss.all_labelled[0])) if ctx.reduction == "mean" else grad_output
        grad_output = grad_all[loss.labelled] if ctx.reduction == "none" else grad_all

        if needs_formula(grad_output) and loss.task.shard is not None:
            with torch.no_grad():  # as in Megatron, whose backward takes the softmax for a constant
                gradient = loss.logits_gradient(logits, torch.ones_like(loss.task.shard.results[:, 0]))
            gradient = gradient * grad_output[:, None]
        elif needs_formula(grad_output):

            def formula(logits: Tensor) -> Tensor:
                upcast = logits[loss.labelled].to(grad_output.dtype)
                return F.cross_entropy(
                    upcast, loss.task.targets, reduction="none", label_smoothing=loss.task.label_smoothing
                )

            (gradient,) = gradients_of(formula, [logits], [True], grad_output.expand(len(loss.labelled)))
        else:
            form = shaped(*logits.shape, dtype=logits.dtype)
            gradient = _Gradient(form, logits.device, partial(loss.logits_gradient, logits, grad_all))
            gradient.origin, gradient.losses = loss.origin, [(loss, grad_output)]
            gradient.steps_to_undo = ctx.steps_to_undo
        return gradient, None, None, None
