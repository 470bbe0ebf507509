"""The linear layers of grouped experts, with Transformer Engine's parameter and checkpoint names."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from autopatch.kernels.grouped import grouped_matmul
from autopatch.patches.arguments import with_known_keywords
from autopatch.patches.megatron import process_groups
from autopatch.patches.megatron.extra_state import WithEmptyExtraState


class _GroupedLinear(WithEmptyExtraState):
    split_axes: ClassVar[dict[str, int]]
    single_layer: ClassVar[Any]

    def __init__(
        self, num_gemms: int, input_size: int, output_size: int, *, bias: bool, skip_bias_add: bool,
        pg_collection: Any = None, num_virtual_experts: int = 0, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if num_virtual_experts:
            raise ValueError("Virtual experts need Transformer Engine.")
        self.num_gemms, self.use_bias, self.skip_bias_add = num_gemms, bias, skip_bias_add
        self._groups = pg_collection or process_groups.Global()
        for index in range(num_gemms):
            # Megatron's own layer knows how to size, initialise and mark one expert's parameters.
            build = with_known_keywords(self.single_layer, tp_group=self._groups.expt_tp)
            single = build(input_size, output_size, bias=bias, skip_bias_add=True, **kwargs)
            for name, parameter in single.named_parameters():
                self.register_parameter(f"{name}{index}", parameter)

    def _per_expert(self, name: str) -> list[Tensor]:
        return [getattr(self, f"{name}{index}") for index in range(self.num_gemms)]

    def forward(self, x: Tensor, m_splits: list[int]) -> tuple[Tensor, list[Tensor] | None]:
        """Maps [tokens, input_size], sorted by expert with ``m_splits`` tokens each, to [tokens, output_size]."""
        output = grouped_matmul(x, [weight.t() for weight in self._per_expert("weight")], m_splits)
        if not self.use_bias:
            return output, None
        if self.skip_bias_add:
            return output, self._per_expert("bias")
        parts = zip(output.split(m_splits), self._per_expert("bias"), strict=True)
        return torch.cat([part + bias for part, bias in parts]), None

    def backward_dw(self) -> None:
        pass

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """Describes the experts as slices of one stacked tensor, as ``SequentialMLP``'s checkpoints do."""
        groups, metadata, sharded = self._groups, metadata or {}, {}
        describe = with_known_keywords(
            make_sharded_tensors_for_checkpoint, tp_group=groups.expt_tp, dp_cp_group=groups.expt_dp
        )
        for index in range(self.num_gemms):
            expert = groups.ep.rank() * self.num_gemms + index
            if metadata.get("singleton_local_shards"):
                key, offsets = f"{expert}.{prefix}", sharded_offsets
            else:
                key = prefix
                offsets = (*sharded_offsets, (len(sharded_offsets), expert, groups.ep.size() * self.num_gemms))
            state = {name: getattr(self, f"{name}{index}") for name in ("weight", "bias")[: 1 + self.use_bias]}
            shards = describe({**state, "_extra_state": None}, "", self.split_axes, offsets)
            replace_prefix_for_sharding(shards, "", key)
            for name, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], groups.expt_dp.rank())
                sharded[f"{prefix}{name}{index if index or name in state else ''}"] = shard
        return sharded


class TEColumnParallelGroupedLinear(_GroupedLinear):
    split_axes: ClassVar = {"weight": 0, "bias": 0}
    single_layer = layers.ColumnParallelLinear


class TERowParallelGroupedLinear(_GroupedLinear):
    split_axes: ClassVar = {"weight": 1}
    single_layer = staticmethod(partial(layers.RowParallelLinear, input_is_parallel=True))
