"""Fixes Megatron's faults under tensor, expert and pipeline parallelism."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import process_groups


def reduce_contiguous(original: Function) -> Function:
    @wraps(original)
    def _reduce(input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(input_.contiguous(), *args, **kwargs)

    return _reduce


def mark_offsets_as_split(original: Function) -> Function:
    """Marks a learned ``softmax_offset`` as tensor-parallel, so that every rank's counts in the gradient norm."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if isinstance(offsets := getattr(self, "softmax_offset", None), nn.Parameter):
            parameter: Any = offsets  # Megatron's marks are not in torch's types
            parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, 0, 1

    return __init__


def reduce_experts_in_their_own_group(original: Function) -> Function:
    """Reduces experts' gradients over the expert groups, if the experts have a tensor-parallel size of their own."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.config.expert_tensor_parallel_size != self.config.tensor_model_parallel_size:
            for parameter in self.experts.parameters():
                parameter.allreduce = False
            for linear in self.experts.modules():  # in 0.12, unsplit experts would use the tensor-parallel group
                if hasattr(linear, "explicit_expert_comm"):
                    linear.explicit_expert_comm = True

    return __init__


def refuse_experts_without_sequence_parallelism(original: Function) -> Function:
    @wraps(original)
    def get_megatron_optimizer(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        for module in (module for chunk in model_chunks for module in chunk.modules()):
            is_split = type(module).__name__ == "MoELayer" and module.config.tensor_model_parallel_size > 1
            if is_split and module.training and not module.config.sequence_parallel:
                raise context.refusal(
                    "megatron-parallel.experts-need-sequence",
                    f"experts cannot train with tensor_model_parallel_size={module.config.tensor_model_parallel_size} "
                    "and sequence_parallel=False, as every rank would send them the same tokens. "
                    "Set sequence_parallel=True.",
                )
        return original(config, model_chunks, *args, **kwargs)

    return get_megatron_optimizer


def _sends_backward_first(function: Function) -> bool:
    """Says whether a function sends to the previous stage before the next, judging by the order of its variables.

    Newer releases send in the right order, which a swap would undo.
    """
    sends = [name for name in inspect.unwrap(function).__code__.co_varnames if name in ("send_prev_op", "send_next_op")]
    return sends == ["send_prev_op", "send_next_op"]


def batch_in_receiving_order(original: Function) -> Function:
    """Swaps the two sends if the previous and next stage are one rank, which would take gradients for activations."""

    @wraps(original)
    def _batched_p2p_ops(**kwargs: Any) -> Any:
        if kwargs["prev_pipeline_rank"] == kwargs["next_pipeline_rank"]:
            kwargs["tensor_send_prev"], kwargs["tensor_send_next"] = (
                kwargs["tensor_send_next"],
                kwargs["tensor_send_prev"],
            )
        return original(**kwargs)

    return _batched_p2p_ops if _sends_backward_first(original) else original


def shapes_in_receiving_order(original: Function) -> Function:
    """Swaps the two shapes that ``P2PCommunicator`` sends, if the previous and the next stage are one rank."""

    @wraps(original)
    def _communicate_shapes(self: Any, tensor_send_next: Any, tensor_send_prev: Any, *args: Any, **kwargs: Any) -> Any:
        if self.prev_rank == self.next_rank and not self.config.use_ring_exchange_p2p:
            tensor_send_next, tensor_send_prev = tensor_send_prev, tensor_send_next
        return original(self, tensor_send_next, tensor_send_prev, *args, **kwargs)

    return _communicate_shapes if _sends_backward_first(original) else original


def global_shapes_in_receiving_order(original: Function) -> Function:
    """Swaps the two shapes that are sent between two stages, in releases that have no ``P2PCommunicator``."""

    @wraps(original)
    def _communicate_shapes(tensor_send_next: Any, tensor_send_prev: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs["config"] if "config" in kwargs else args[2]
        if process_groups.Global().pp.size() == 2 and not config.use_ring_exchange_p2p:
            tensor_send_next, tensor_send_prev = tensor_send_prev, tensor_send_next
        return original(tensor_send_next, tensor_send_prev, *args, **kwargs)

    return _communicate_shapes if _sends_backward_first(original) else original


def loss_of_own_vocabulary(original: Function) -> Function:
    """Cuts gathered logits back to this rank's part of the vocabulary, which the tensor-parallel loss expects."""

    @wraps(original)
    def compute_language_model_loss(self: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core import parallel_state

        if (size := self.config.tensor_model_parallel_size) > 1 and logits.size(-1) == getattr(self, "vocab_size", 0):
            group = getattr(self, "tp_group", None) or parallel_state.get_tensor_model_parallel_group()
            logits = logits.chunk(size, -1)[group.rank()].contiguous()
        return original(self, labels, logits, *args, **kwargs)

    return compute_language_model_loss
