"""Says at the first optimizer step that ``--cp`` cannot split the model that is being trained.

If the ranks of a group were given one batch, they only repeat each other's work, which is a warning. If they were given
different batches, the job trains on more data than ``--cp`` promises, which is an error.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from autopatch.base import outcomes
from autopatch.parallel import digests, rendezvous
from autopatch.patches import context, cp_group

RULE = "context-parallel-torch.unsplit"
_SPLITTABLE = ("transformers.modeling_utils", "megatron.core.transformer.module")  # where their base classes are
_WRAPPERS = ("torch", "lightning", "lightning_fabric", "pytorch_lightning", "deepspeed", "accelerate")


def watch_first_step(_torch: ModuleType) -> None:
    watch = _FirstStep()
    context.assign_entry(watch.forward_hooks, RULE, watch.before_forward)
    context.assign_entry(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks, RULE, watch.before_step)


class _FirstStep:
    """Notes the first model that is trained, and its first input, through torch's hooks on all modules."""

    def __init__(self) -> None:
        self.forward_hooks: Any = nn.modules.module._global_forward_pre_hooks
        self._model = ""
        self._batch: str | None = None
        self._is_settled = False

    def before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if any(base.__module__ in _SPLITTABLE for part in module.modules() for base in type(part).__mro__):
            self._settle()  # its own pack splits it, or says why not. To that pack, this hook would be the script's.
            return
        trains = any(parameter.requires_grad and not parameter.is_meta for parameter in module.parameters())
        if not self._model and trains and torch.is_grad_enabled():
            self._model = _name_of(module)
        # These hooks get no keyword arguments, so the first tensors may be those of a submodule.
        tensors = [leaf for leaf in tree_leaves(args) if type(leaf) is Tensor and leaf.layout is torch.strided]
        if self._model and tensors:
            self._batch = digests.of_tensors({"batch": [x for x in tensors if not (x.is_meta or x.is_nested)]})["batch"]
            self.forward_hooks.pop(RULE, None)

    def _settle(self) -> None:
        self._is_settled = True
        self.forward_hooks.pop(RULE, None)

    def before_step(self, *_: Any) -> None:
        if not self._is_settled:
            (torch.compiler.disable(self._judge) if torch.compiler.is_compiling() else self._judge)()

    def _judge(self) -> None:
        self._settle()
        if any(entry["rule"].startswith("context-parallel") for entry in outcomes.layers()):
            return
        size, model = context.cp_size(), self._model or "this model"
        cause = f"--cp {size} cannot split {model}: it splits only models of transformers and Megatron"
        if len(set(self._batches_of_group()) - {None}) > 1:
            raise context.refusal(
                RULE,
                f"{cause}.\n  The ranks of a group were also given different batches, so the job would train as plain "
                f"data parallelism, on {size} times the data that --cp {size} means.\n  Run without --cp.",
            )
        context.warn(f"{cause}. Each rank runs whole sequences, which saves no memory and no time. Run without --cp.")

    def _batches_of_group(self) -> list[str | None]:
        if not dist.is_initialized():
            return []
        # As for an evaluation, a rank gives up if the others do not come: a script may step on one rank alone.
        purpose, timeout = rendezvous.Purpose.EVALUATION, float(context.setting("cp_wait"))
        return rendezvous.wait_for_group(cp_group.group(), purpose, self._batch, timeout) or []


def _name_of(model: nn.Module) -> str:
    """Returns the class name of a model, without its wrappers, such as DDP or torch.compile's."""
    while len(model._modules) == 1 and type(model).__module__.partition(".")[0] in _WRAPPERS:
        model = next(model.children(), nn.Module())
    return type(model).__name__.removeprefix("FSDP")
