"""Logits that remember how they came from the output layer, and the gradient that finds its way back to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.deferred import Deferred, aten, shaped
from autopatch.kernels.gradients import gradients_of, may_overwrite, needs_formula
from autopatch.kernels.loss import chunks, saving

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


class Share(NamedTuple):
    """Several processes have the same logits and targets, and each works out the loss of its own tokens."""

    hidden_states: Tensor  # [own tokens, width]
    rows: Tensor  # for each token, its row there, or -1
    processes: int
    summed: Callable[[Tensor], Tensor]  # over the processes, with a gradient
    whole: Callable[[Tensor], Tensor]  # from the gradient of own tokens to that of all


@dataclass
class Origin:
    """One call of the output layer."""

    hidden_states: Tensor  # as it was given; the head has it flat
    head: chunks.Head
    needs_gradient: list[bool]
    was_fused: bool = False
    was_built: bool = False
    is_out: bool = False  # whether the model has returned, so that the script may keep these logits
    hooks: object = field(default_factory=saving.hooks)
    share: Share | None = None
    approves: Callable[[Origin, Callable[[Tensor], Tensor]], bool] | None = None  # of a way from logits to a loss
    compute: Callable[..., tuple[Tensor, list[Tensor | None]]] = chunks.losses_and_gradients

    def build(self, shape: tuple[int, ...]) -> Tensor:
        self.was_built = True
        return self.head.logits(self.head.hidden_states).view(shape)


class _Recipe(NamedTuple):
    rows: Tensor  # shaped like the logits, with a last dimension of 1: the token that each row belongs to
    steps: tuple[chunks.Step, ...] = ()  # the casts, scalings and caps since the output layer
    trail: tuple[chunks.Step, ...] = ()  # all operators since then


def linear(hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Logits:
    """``F.linear``, deferred. It copies its operands: the logits may be read after an optimizer has changed those."""
    operands = _own(hidden_states), _own(weight), None if bias is None else _own(bias)
    needed = [part is not None and part.requires_grad for part in operands]
    values = operands[0].detach()
    head = chunks.Head(values.view(-1, values.size(-1)), *(None if x is None else x.detach() for x in operands[1:]))
    logits: Logits = _Projection.apply(
        *operands, Origin(values, head, needed), (*hidden_states.shape[:-1], len(weight))
    )
    return logits


def _own(operand: Tensor) -> Tensor:
    if isinstance(operand, Deferred):  # no optimizer's, and a copy would be built beside it
        return operand.to(devices.product_dtype(operand))
    return operand.to(devices.product_dtype(operand), memory_format=torch.contiguous_format, copy=True)


def _pointwise(source: Deferred, operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The form of the result, if this is a cast, or a scaling by a plain number."""
    form = source._form
    if operator in _SCALINGS and isinstance(args[1], int | float):
        return torch.empty_like(form)
    dtype = kwargs.get("dtype") or form.dtype
    stays = (kwargs.get("device") or source.device) == source.device and not kwargs.get("pin_memory")
    if operator is aten._to_copy.default and stays and dtype.is_floating_point:
        return torch.empty_like(form, dtype=dtype, memory_format=kwargs.get("memory_format") or torch.preserve_format)
    return None


class Logits(Deferred):
    _source: Origin | None = None
    _recipe: _Recipe | None = None  # None once they are detached

    @property
    def origin(self) -> Origin:
        assert self._source is not None
        return self._source

    def _run(self, build: Callable[[], Tensor]) -> None:
        super()._run(build)
        self._recipe = self._source = None  # they hold a copy of the output layer's weight

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        recipe, form, rest, source = self._recipe, self._form, args[1:], self._source
        if source and source.is_out and not operator.is_view and 2 * form.numel() < source.head.weight.numel():
            return None  # a small copy, which must not keep the much larger weight

        def step(logits: Tensor) -> Tensor:
            return operator(logits, *rest, **kwargs)

        if operator in _RESHAPES or operator is aten.slice.Tensor or operator is aten.alias.default:
            result = operator(form, *rest)
            if result.shape[-1:] != form.shape[-1:]:
                return None
            if recipe is not None:
                # Any other slice is along a dimension that the rows have too.
                keeps_all = result.numel() == form.numel()
                rows = recipe.rows.reshape(*result.shape[:-1], 1) if keeps_all else operator(recipe.rows, *rest)
                recipe = recipe._replace(rows=rows)
        elif operator is aten.clone.default:
            result = torch.empty_like(form, **kwargs)
        elif operator is aten.detach.default:
            result, recipe = form, None
        else:
            result = (
                torch.empty_like(form) if operator is aten.tanh.default else _pointwise(self, operator, args, kwargs)
            )
            if result is None:
                return None
            if recipe is not None:
                recipe = recipe._replace(steps=(*recipe.steps, step))
        derived = self.derived(result, operator, args, kwargs)
        derived._recipe, derived._source = recipe and recipe._replace(trail=(*recipe.trail, step)), source
        return derived

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            loss = _fused(*args, **kwargs or {}) if function is F.cross_entropy else None
            return function(*args, **kwargs or {}) if loss is None else loss


def _fused(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """None leaves the call to torch, which also has the errors for a wrong one."""
    if not (isinstance(logits, Logits) and logits.is_pending and logits._recipe is not None and logits.dim() == 2):
        return None
    origin, (rows, steps, trail) = logits.origin, logits._recipe
    # A checkpoint around the loss alone may find the logits built when it recomputes, and must take the same way.
    if saving.hooks() != origin.hooks or not may_overwrite():
        return None
    has_classes = type(target) is Tensor and target.dtype == torch.int64 and target.shape == logits.shape[:1]
    is_plain = all(value is None for value in others.values()) and reduction in ("mean", "sum", "none")
    if not (has_classes and is_plain and 0 <= label_smoothing <= 1 and target.device == logits.device):
        return None
    counted = (target != ignore_index).nonzero()[:, 0]
    targets = target[counted]
    if ((targets < 0) | (targets >= logits.size(1))).any():
        return None

    origin.was_fused, share = True, origin.share
    head, rows, everyones = origin.head, rows[counted, 0], (counted, targets)
    if share is not None:
        own = (share.rows[rows] >= 0).nonzero()[:, 0]
        head, rows, counted, targets = (
            head._replace(hidden_states=share.hidden_states),
            share.rows[rows[own]],
            counted[own],
            targets[own],
        )
    task = chunks.Task(head, steps, rows, targets, label_smoothing)
    # Not in float16, where the gradient must be scaled before it is rounded.
    is_early = reduction != "none" and torch.float16 not in (logits.dtype, origin.head.weight.dtype)
    is_early = is_early and torch.is_grad_enabled() and logits.requires_grad
    loss = _CrossEntropy.apply(logits.clone(), origin, task, counted, everyones, reduction, is_early)

    def again(logits: Tensor) -> Tensor:
        for step in trail:
            logits = step(logits)
        return F.cross_entropy(
            logits, target, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )

    if share is not None:
        loss = share.summed(loss)
    elif origin.approves and not origin.approves(origin, again):
        return None
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


class _Gradient(Deferred):
    """The loss's gradient, on its way back through the steps of the recipe."""

    origin: Origin
    of_head: Callable[[], list[Tensor | None]]
    steps_to_undo: int  # off at the end if a hook has scaled it on the way

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        form, undone = self._form, 0
        if operator in _RESHAPES or operator in (aten.detach.default, aten.alias.default):
            result = operator(form, *args[1:])
        elif operator is aten.clone.default:
            result = torch.empty_like(form, **kwargs)
        elif operator is aten.slice_backward.default:
            result = shaped(*args[1], dtype=form.dtype)
        elif operator is aten.tanh_backward.default and form.is_contiguous():
            result, undone = torch.empty_like(form), 1
        else:
            result, undone = _pointwise(self, operator, args, kwargs), 1
        if result is None:
            return None
        derived = self.derived(result, operator, args, kwargs)
        derived.origin, derived.of_head, derived.steps_to_undo = self.origin, self.of_head, self.steps_to_undo - undone
        return derived


class _Projection(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, origin: Origin, shape: tuple[int, ...]
    ) -> Logits:
        ctx.save_for_backward(hidden_states, weight)
        ctx.origin = id(origin)  # the node outlives backward, and must not keep the operands
        logits = Logits(shaped(*shape, dtype=weight.dtype), weight.device, partial(origin.build, shape))
        rows = torch.arange(len(origin.head.hidden_states), device=hidden_states.device).view(*shape[:-1], 1)
        logits._source, logits._recipe = origin, _Recipe(rows)
        return logits

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        is_ours = isinstance(grad_output, _Gradient) and id(grad_output.origin) == ctx.origin
        if is_ours and grad_output.is_pending and grad_output.steps_to_undo == 0:
            return (*grad_output.of_head(), None, None)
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
    """What backward needs."""

    origin: Origin
    task: chunks.Task
    counted: Tensor
    everyones: tuple[Tensor, Tensor]  # the counted rows and their targets, with those of other processes
    early: list[Tensor | None] | None
    share: Share | None

    def of_head(self, grad_output: Tensor) -> list[Tensor | None]:
        early, self.early = self.early, None
        if early is not None:
            gradients = [None if gradient is None else gradient.mul_(grad_output) for gradient in early]
        else:
            each = grad_output.expand(len(self.counted))
            gradients = self.origin.compute(self.task, self.origin.needs_gradient, each)[1]
        if (grad_hidden_states := gradients[0]) is not None:
            gradients[0] = (
                self.share.whole(grad_hidden_states)
                if self.share
                else grad_hidden_states.view(self.origin.hidden_states.shape)
            )
        return gradients

    def of_logits(self, logits: Tensor, grad_output: Tensor) -> Tensor:
        """For all tokens, as a script may read it."""
        counted, targets = self.everyones
        log_probs = logits[counted].log_softmax(-1, dtype=grad_output.dtype)
        gradient = chunks.gradient_in_place(log_probs, targets[:, None], self.task.smoothing)
        each = (grad_output[counted] if grad_output.dim() else grad_output) / (
            self.share.processes if self.share else 1
        )
        gradient = gradient.mul_(each.reshape(-1, 1)).to(logits.dtype)
        return gradient.new_zeros(logits.shape).index_copy_(0, counted, gradient)


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """A single number's gradient only scales the rest, so forward works those out while it has each chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Logits,
        origin: Origin,
        task: chunks.Task,
        counted: Tensor,
        everyones: tuple[Tensor, Tensor],
        reduction: str,
        is_early: bool,
    ) -> Tensor:
        losses, gradients = origin.compute(task, origin.needs_gradient if is_early else [False] * 3)
        ctx.save_for_backward(logits)
        ctx.loss = _Loss(origin, task, counted, everyones, gradients if is_early else None, origin.share)
        ctx.reduction, count = reduction, len(everyones[0])
        if reduction == "none":
            return losses.new_zeros(len(logits)).index_copy_(0, counted, losses)
        return losses.sum() if reduction == "sum" else losses.sum() / (count or math.nan)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (logits,), loss = ctx.saved_tensors, ctx.loss
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.loss  # a script may keep its losses for a whole epoch
        of_all = grad_output / max(1, len(loss.everyones[0])) if ctx.reduction == "mean" else grad_output
        grad_output = of_all[loss.counted] if ctx.reduction == "none" else of_all

        if needs_formula(grad_output):

            def formula(logits: Tensor) -> Tensor:
                precise = logits[loss.counted].to(grad_output.dtype)
                return F.cross_entropy(
                    precise, loss.task.targets, reduction="none", label_smoothing=loss.task.smoothing
                )

            (gradient,) = gradients_of(formula, [logits], [True], grad_output.expand(len(loss.counted)))
        else:
            form = shaped(*logits.shape, dtype=logits.dtype)
            gradient = _Gradient(form, logits.device, partial(loss.of_logits, logits, of_all))
            gradient.origin, gradient.of_head = loss.origin, partial(loss.of_head, grad_output)
            gradient.steps_to_undo = len(loss.task.steps)
        return gradient, None, None, None, None, None, None
