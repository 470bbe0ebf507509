"""The fused loss of a causal language model, which scripts call from a ``forward`` of their own."""

from __future__ import annotations

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..functional import CrossEntropyOutput, liger_fused_linear_cross_entropy

_OPTIONS = frozenset(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def LigerForCausalLMLoss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    labels: Tensor,
    hidden_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None,
    **kwargs: Any,  # a model passes all of its own, of which only some are the loss's
) -> Any:
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    result = liger_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size),
        lm_head_weight,
        shift_labels.reshape(-1).to(hidden_states.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        softcap=final_logit_softcapping,
        **{name: value for name, value in kwargs.items() if name in _OPTIONS},
    )
    loss, _, accuracy, predictions = unpack_cross_entropy_result(result)
    loss = loss if num_items_in_batch is None else loss / num_items_in_batch
    return loss if accuracy is None and predictions is None else CrossEntropyOutput(loss, None, accuracy, predictions)


def unpack_cross_entropy_result(result: Any) -> tuple[Any, ...]:
    """Returns the loss, the z-loss, the accuracy and the predicted tokens, with None for those not asked for."""
    if isinstance(result, CrossEntropyOutput):
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens
    return (*(result if isinstance(result, tuple) else [result]), None, None, None)[:4]
