"""Decides, for each call of a model, whether the ranks split it or each runs all of it. The numbers are the same."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autopatch.parallel import meeting
from autopatch.patches import context, peers
from autopatch.patches.arguments import Function
from autopatch.patches.transformers.context_parallel import RULE, caches
from autopatch.patches.transformers.context_parallel.tokens import tensors_in

_generating: ContextVar[bool] = ContextVar("autopatch_generating", default=False)


@dataclass
class Call:
    """A call from the script. The language model may be this model, or lie inside it."""

    model: Any
    values: dict[str, Any]
    split_over: Any = None  # the group, once layers have been split

    @cached_property
    def trains(self) -> bool:
        """Then every rank must come."""
        return torch.is_grad_enabled() and (self.model.training or self.values.get("labels") is not None)

    @cached_property
    def why_whole(self) -> str:
        peers.world_size()
        if _generating.get():
            return "it was generating"
        if self.trains:
            self._meet()
        if reason := self._why_not_splittable():
            if self.trains:
                context.warn(f"--cp does not split a training step of {type(self.model).__name__}: {reason}.")
            return reason
        if self.trains or meeting.all_came(self._group, meeting.digests(self._inputs())):
            return ""
        context.warn(
            f"the ranks that share a sequence did not all evaluate one batch within {meeting.PATIENCE_SECONDS} s. "
            "Until the next training step, each evaluates whole sequences, which takes more memory."
        )
        return "not all ranks came with this batch"

    def _why_not_splittable(self) -> str:
        values, config = self.values, self.model.config
        if values.get("use_cache") or caches.is_given(values):
            return "it was given a cache, or use_cache=True"
        has_cache = values.get("use_cache") is None and getattr(config.get_text_config(), "use_cache", False)
        if has_cache and not self.trains and values.get("labels") is None:
            return "it may start decoding, as it has neither labels nor use_cache=False"
        if values.get("output_attentions", getattr(config, "output_attentions", False)):
            return "its attention weights were asked for"
        return "" if self.trains or dist.is_initialized() else "there is no process group yet"

    @cached_property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def _group(self) -> Any:
        if not dist.is_initialized():  # a script for one device
            dist.init_process_group(dist.get_default_backend_for_device(self._device))
        return peers.group()

    @cached_property
    def is_data_parallel(self) -> bool:
        """Whether a wrapper takes the mean of the gradients, and so of a group's."""
        if (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:
            ranks = set(dist.get_process_group_ranks(wrapper.process_group))
            if not ranks.issuperset(dist.get_process_group_ranks(self._group)):
                raise context.refusal(RULE, "DDP's process group must hold all ranks that share a sequence.")
            return True
        return any(vars(part).get("_is_fsdp_managed_module") for part in self.model.modules())

    def _inputs(self) -> dict[str, list[Tensor]]:
        has_ids = any(isinstance(self.values.get(name), Tensor) for name in ("input_ids", "labels"))
        return {
            # What the script has computed may have passed through dropout.
            name: [part for part in tensors if not (has_ids and part.requires_grad)]
            for name, value in self.values.items()
            if (tensors := list(tensors_in(value)))
        }

    def _meet(self) -> None:
        group, shared = self._group, self._inputs()
        if not self.is_data_parallel:
            weights = [
                parameter
                for parameter in self.model.parameters()
                if parameter.requires_grad and type(parameter) is nn.Parameter
            ]
            shared["weights"] = weights[:2] + weights[-2:]
        if any(name.endswith("layerdrop") and rate for name, rate in vars(self.model.config).items()):
            shared["the random state, which LayerDrop needs alike"] = [torch.get_rng_state()]
        different = meeting.differences(group, meeting.digests(shared), self._device)
        ranks = " and ".join(map(str, dist.get_process_group_ranks(group)))
        if different == ["weights"]:
            cause = f"ranks {ranks} share each sequence, but hold different weights. Give them one seed, or use DDP."
            raise context.refusal(RULE, cause)
        if different:
            size = group.size()
            raise context.refusal(
                RULE,
                f"ranks {ranks} share each sequence, but were given different batches ({', '.join(different)}).\n"
                f"  Use DistributedSampler or accelerate's loaders, or choose and seed data by rank // {size}, "
                f"among world_size // {size} replicas.",
            )


def whole_while_generating(original: Function) -> Function:
    @wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Any:
        token = _generating.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _generating.reset(token)

    return generate
