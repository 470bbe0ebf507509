"""Refuses the flags of ``megatron.training`` that need NVIDIA's hardware or a missing package, all in one error."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import extensions


class Need(NamedTuple):
    what: str
    is_met: Callable[[], bool]


def _gpu(what: str) -> Need:
    return Need(what, lambda: context.device() == "cuda")


def _transformer_engine(what: str) -> Need:
    return Need(f"Transformer Engine's {what}", lambda: extensions.works(extensions.TE))


def _package(name: str) -> Need:
    return Need(f"the package {name}", lambda: importlib.util.find_spec(name) is not None)


def _has(args: Any, *names: str) -> bool:
    return any(getattr(args, name, None) for name in names)


class Flag(NamedTuple):
    name: str
    need: Need
    cure: str = "Remove it."
    values: tuple[str, ...] = ()  # those that have the need; with none listed, any that is true
    attribute: str = ""  # of the parsed arguments, if it is not the flag's own name
    when: Callable[[Any], bool] = lambda _args: True

    def as_given(self, args: Any) -> str | None:
        """Returns the flag as the user wrote it, or None if ``args`` does not ask for what needs it."""
        value = getattr(args, self.attribute or self.name[2:].replace("-", "_"), None)
        if not (value in self.values if self.values else value) or not self.when(args):
            return None
        return self.name if value is True else f"{self.name} {value}"


_FP8, _FP4 = _transformer_engine("FP8 kernels"), _transformer_engine("FP4 kernels")
_GRAPHS = Need("CUDA graphs", lambda: context.device() == "cuda" or extensions.works(extensions.TE))
_LOGITS, _OFFLOAD = _transformer_engine("attention kernel"), _transformer_engine("activation offload")
_DEEP_EP, _BUFFERS, _SHARP = _gpu("DeepEP"), _gpu("NCCL's user buffers"), _gpu("NVIDIA's SHARP switches")
_KITCHEN = _gpu("NVIDIA's Kitchen")
_BF16 = "Remove it, and train with --bf16."
_RECOMPUTE = "Remove it. --recompute-granularity saves activation memory too."
_ALL_TO_ALL = "Use --moe-token-dispatcher-type alltoall instead."

FLAGS = (
    Flag("--fp8-format", _FP8, _BF16, attribute="fp8"),
    Flag("--fp8-param-gather", _FP8),
    Flag("--reuse-grad-buf-for-mxfp8-param-ag", _FP8),
    Flag("--moe-router-padding-for-fp8", _FP8),
    Flag("--moe-router-padding-for-quantization", _FP8),
    Flag("--te-precision-config-file", _FP8),
    Flag("--fp4-format", _FP4, _BF16, attribute="fp4"),
    Flag("--fp4-param-gather", _FP4, attribute="fp4_param"),
    Flag("--kitchen-config-file", _KITCHEN),
    Flag("--kitchen-recipe-number", _KITCHEN),
    Flag("--use-kitchen-attention", _KITCHEN),
    Flag("--cuda-graph-impl", _GRAPHS, values=("local", "transformer_engine", "full_iteration")),
    Flag("--enable-cuda-graph", _GRAPHS),
    Flag("--external-cuda-graph", _GRAPHS),
    Flag("--rl-training-cuda-graphs", _GRAPHS),
    Flag("--moe-token-dispatcher-type", _DEEP_EP, _ALL_TO_ALL, ("flex",), when=lambda args: bool(args.num_experts)),
    Flag("--moe-enable-deepep", _DEEP_EP),
    Flag("--use-nccl-ub", _BUFFERS, attribute="nccl_ub"),
    Flag("--fsdp-manual-registration", _BUFFERS),
    Flag("--use-sharp", _SHARP),
    Flag("--sharp-enabled-group", _SHARP),
    Flag("--symmetric-ar-type", _transformer_engine("all-reduce over NVLink")),
    Flag("--inference-fuse-tp-communication", _gpu("NVLink")),
    Flag("--pipeline-model-parallel-comm-backend", _gpu("UCC on CUDA"), values=("ucc",)),
    Flag("--refit-method", _gpu("NVSHMEM"), "Use --refit-method gloo instead.", ("nvshmem",)),
    Flag("--qk-clip", _LOGITS, "Remove it. --qk-layernorm bounds the attention logits too, but changes the model."),
    Flag("--log-max-attention-logit", _LOGITS),
    Flag("--cpu-offloading-num-layers", _OFFLOAD, _RECOMPUTE),
    Flag("--fine-grained-activation-offloading", _OFFLOAD, _RECOMPUTE),
    Flag("--batch-invariant-mode", _transformer_engine("layers")),
    Flag("--transformer-impl", _transformer_engine("inference layers"), values=("inference_optimized",)),
    Flag(
        "--init-model-with-meta-device", _transformer_engine("layers under --use-megatron-fsdp"),
        when=lambda args: _has(args, "use_megatron_fsdp"),
    ),
    Flag(
        "--data-parallel-sharding-strategy", _gpu("weight buffers that --use-megatron-fsdp does not make for it"),
        "Set it to optim, optim_grads or optim_grads_params.", ("no_shard",),
        when=lambda args: _has(args, "use_megatron_fsdp"),
    ),
    Flag(
        "--swiglu", _gpu("16-bit weights to be saved under --use-megatron-fsdp"), "Add --bf16.",
        when=lambda args: _has(args, "use_megatron_fsdp") and _has(args, "save") and not _has(args, "bf16", "fp16"),
    ),
    Flag(
        "--use-torch-fsdp2", _gpu("a way to save experts, which Megatron lacks"), "Use --use-megatron-fsdp instead.",
        when=lambda args: _has(args, "num_experts") and _has(args, "save"),
    ),
    Flag(
        "--use-legacy-models", _transformer_engine("layers"), "Remove it, to train megatron-core's model.",
        # The local legacy layers read this argument, and so cannot be built in the releases that have dropped it.
        when=lambda args: args.transformer_impl != "local" or not hasattr(args, "apply_layernorm_1p"),
    ),
    Flag(
        "--use-precision-aware-optimizer", _transformer_engine("FusedAdam"),
        "Remove it, with any --main-grads-dtype, --main-params-dtype, --exp-avg-dtype and --exp-avg-sq-dtype.",
        when=lambda args: not _has(args, "optimizer_cpu_offload"),
    ),
    Flag(
        "--experimental-attention-variant", _package("fast_hadamard_transform"), "Remove it, for dense attention.",
        ("dsa",),
    ),
    Flag("--optimizer", _package("emerging_optimizers"), "Install it, or use --optimizer adam.", ("muon", "dist_muon")),
    Flag("--enable-ft-package", _package("nvidia_resiliency_ext"), "Install it, or remove the flag."),
    Flag("--non-persistent-ckpt-type", _package("nvidia_resiliency_ext"), "Install it, or use global.", ("local",)),
    Flag("--wandb-project", _package("wandb"), "Install it, or remove the flag."),
    Flag("--export-kd-teacher-load", _package("modelopt"), "Install nvidia-modelopt, or train without a teacher."),
)  # fmt: skip


def _refusals(args: Any) -> Iterator[str]:
    for flag in FLAGS:
        if (given := flag.as_given(args)) and not flag.need.is_met():
            yield f"  {given} needs {flag.need.what}. {flag.cure}"


def refuse_together(original: Function) -> Function:
    """Checks the flags before Megatron does, which would stop at the first, or fail later without naming it."""

    @wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if refusals := list(_refusals(args)):
            heading = f"these flags ask for what cannot run here, on {context.device()}:"
            raise context.refusal("megatron-training.unsupported-flags", "\n".join([heading, *refusals]))
        if _has(args, "delay_wgrad_compute") and not extensions.works(extensions.TE):
            # The config would turn it off too, but Megatron first asserts on Transformer Engine's version.
            args.delay_wgrad_compute = False
            context.note(f"--delay-wgrad-compute is turned off: it needs {extensions.TE}")
        if _has(args, "log_energy") and context.device() != "cuda":
            context.warn(f"--log-energy has no reading on {context.device()}, so the energy and the power log as 0.")
        return original(args, *rest, **kwargs)

    return validate_args
