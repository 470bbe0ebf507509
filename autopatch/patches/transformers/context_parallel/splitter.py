"""Judges and splits modules, whether layers or their parts, for one forward pass and its recomputation."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.errors import AutopatchError
from autopatch.base.types import Function
from autopatch.parallel import rendezvous
from autopatch.patches import context, whole
from autopatch.patches.transformers.context_parallel import RULE, copies, proof, recorded
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.proof import Proven
from autopatch.patches.transformers.context_parallel.shards import Shards
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens
from autopatch.patches.transformers.context_parallel.verdicts import LayerVerdicts
from autopatch.patches.transformers.context_parallel.whole_work import WholeWork

_SAMPLE = 256


def refusal(model: Any, part: nn.Module, cause: str) -> AutopatchError:
    """Returns the error for a part of a model that ``--cp`` cannot run."""
    name = next((name for name, module in model.named_modules() if module is part), "")
    place = f'layer "{name}" ({type(part).__name__})' if name else type(part).__name__
    return context.refusal(RULE, f'model type "{model.config.model_type}", {place}: {cause}.')


class Splitter:
    """Holds what all the modules of one stack of layers have in common."""

    def __init__(self, call: ModelCall, layers: list[nn.Module], norms: list[nn.Module]) -> None:
        self.call, self._layers, self._norms = call, layers, norms
        setting = call.model.config._attn_implementation, recorded.names(layers[0])
        self.verdicts = LayerVerdicts(layers + norms, call.group, setting)
        self.work = WholeWork(call.model, layers, call.group.size())
        self.is_worth_splitting: dict[nn.Module, bool] = {}  # for each proven part of a layer
        self.has_split = False
        self.diverged: nn.Module | None = None  # a module whose whole code gave each rank other values
        self._shards = Shards(call)
        self._seed = rendezvous.count(call.group)

    def end_of_pass(self) -> None:
        self._shards.end_of_pass()
        self.verdicts.end_of_pass()

    def next_seed(self) -> int:
        """Returns a new seed, which is the same on all ranks of the group."""
        self._seed = zlib.crc32(str(self._seed).encode())
        return self._seed

    def compare_ranks(self, module: nn.Module, tensor: Any) -> None:
        """Notes, in the first step, if foreign code has computed other values on each rank, as by its own generator."""
        is_values = type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel() >= _SAMPLE
        if not (self.work.is_measuring and is_values):
            return
        own = tensor.detach().flatten()[:: (tensor.numel() // _SAMPLE - 1) | 1][:_SAMPLE].float().nan_to_num().tolist()
        samples = torch.tensor(self.verdicts.of_all_ranks(own), device="cpu")
        # Rounding may differ between ranks, and may send a few tokens to other experts.
        is_far = (samples - samples[0]).abs() > 0.05 * samples.abs().mean()
        if is_far.any(0).float().mean() > 0.05:
            self.diverged = module if self.diverged is None else self.diverged

    def hook_inside(self, module: nn.Module) -> nn.Module | None:
        """Returns a submodule on which the script has a hook, if there is one."""
        parts = module.modules() if self.call.hooked else ()
        return next((part for part in parts if part in self.call.hooked and part is not module), None)

    def verdict(
        self, module: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens, by_foreign: bool = False
    ) -> Proven | str:
        """Returns how to split a layer or a part of one, or the reason that its own code must run whole."""
        if (hooked := self.hook_inside(module)) is not None:
            return f"a hook on its {type(hooked).__name__} would see one rank's tokens"
        for name, value in arguments.values.items():  # gather an encoder's output, say, before the dry run reads it
            for tensor, dim in copies.sequence_dims(name, value, tokens):
                if dim is None and isinstance(tensor, whole.Whole):
                    tensor.resolved()
        try:
            return self.verdicts.verdict_for(module, forward, arguments, tokens, by_foreign)
        except proof.Unsplittable as cause:
            raise refusal(self.call.model, module, str(cause)) from None

    def split(
        self, module: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens, proven: Proven, gathers: bool
    ) -> Any:
        """Runs a layer or a part of one on this rank's shard."""
        self.call.was_split = True
        self.has_split |= module not in self._norms
        # The code between two parts may change what they share, and may be recomputed after this pass.
        shards = self._shards if module in self._layers else Shards(self.call)
        try:
            with self.work.split():
                output = shards.run(module, forward, arguments, tokens, proven, gathers)
        except proof.Unsplittable as cause:
            raise refusal(self.call.model, module, str(cause)) from None
        outcomes.count_layer(RULE, type(module).__name__)
        return output
