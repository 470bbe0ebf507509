"""Watches a training program from outside, in the same way with and without autopatch.

Each optimizer step adds a line of JSON to ``$GALLERY_STEPS/<rank>.jsonl``. The loss is the number that backward starts
from, so it does not depend on what the program chooses to print.
"""

import json
import os
import random
from functools import wraps

import wrapt


class Observer:
    def __init__(self, torch):
        self.torch = torch
        self.losses = []
        self.weights_before = []
        self.depth = 0  # of optimizers that are stepping: a wrapper's step calls that of the optimizer inside it

    def noting_the_loss(self, original):
        @wraps(original)
        def backward(tensors, *args, **kwargs):
            is_nested = self.torch._C._current_graph_task_id() != -1  # as in reentrant checkpointing
            roots = [] if is_nested else tensors if isinstance(tensors, (list, tuple)) else [tensors]
            self.losses += [self.on_host(root).item() for root in roots if getattr(root, "shape", None) in ((), (1,))]
            return original(tensors, *args, **kwargs)

        return backward

    def before_step(self, optimizer, _args, _kwargs):
        self.depth += 1
        if self.depth == 1:
            self.weights_before = [self.on_host(weight) for weight in _weights(optimizer)]

    def after_step(self, optimizer, _args, _kwargs):
        self.depth -= 1
        if self.depth > 0:
            return
        weights = [self.on_host(weight) for weight in _weights(optimizer)]
        step = {
            "losses": self.losses,
            # This module looks like a user's script, so autopatch may tell it "cuda". The dispatcher cannot be told.
            "devices": sorted({self.device_of(weight) for weight in _weights(optimizer)}),
            "changed": any(not new.equal(old) for new, old in zip(weights, self.weights_before, strict=True)),
            "finite": all(bool(weight.isfinite().all()) for weight in weights),
        }
        rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
        with open(os.path.join(os.environ["GALLERY_STEPS"], f"{rank}.jsonl"), "a") as file:
            print(json.dumps(step), file=file)
        self.losses = []

    def on_host(self, tensor):
        """A copy of this rank's part of the tensor."""
        return _local(tensor).detach().to("cpu", self.torch.float32, copy=True)

    def device_of(self, tensor):
        keys, names = self.torch._C._dispatch_keys(_local(tensor)), self.torch._C.DispatchKey
        return "npu" if keys.has(names.PrivateUse1) else "cpu" if keys.has(names.CPU) else "another device"


def _weights(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _local(tensor):
    return getattr(tensor, "_local_tensor", tensor)  # a DTensor's shard


@wrapt.when_imported("torch")
def _watch(torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    # A program that sets no seed must still start from the same weights in each run.
    random.seed(0)
    torch.default_generator.manual_seed(0)
    observer = Observer(torch)
    torch.autograd.backward = observer.noting_the_loss(torch.autograd.backward)
    register_optimizer_step_pre_hook(observer.before_step)
    register_optimizer_step_post_hook(observer.after_step)
