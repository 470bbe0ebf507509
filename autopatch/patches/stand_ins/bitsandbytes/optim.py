"""bitsandbytes' optimizers, in their plain forms. The state has the layout of its 32-bit ones."""

from __future__ import annotations

import math
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from autopatch.patches import context
from autopatch.patches.bitsandbytes import plain
from autopatch.patches.float32_updates import Float32Optimizer, Group
from autopatch.patches.stand_ins import unserved

_RULE, _CURE = "device-bitsandbytes.bitsandbytes", "Install bitsandbytes."
_NESTED = "__bnb_optimizer_quant_state__"  # the key under which newer releases save a parameter's statistics
# Options that change nothing while they have these values. The others that are served only choose a memory format.
_NEUTRAL = {"args": None, "percentile_clipping": 100, "skip_zeros": False, "max_unorm": 0}
_FORMATS = {"optim_bits", "min_8bit_size", "block_wise", "is_paged"}
_HYPERPARAMETERS = {"lr", "betas", "eps", "weight_decay", "alpha", "t_alpha", "t_beta3"}


def _check(options: dict[str, Any], **neutral: Any) -> None:
    for name, value in options.items():
        if name not in _FORMATS and (name, value) not in {**_NEUTRAL, **neutral}.items():
            raise context.refusal(_RULE, f"autopatch's stand-in does not serve {name}={value!r}. {_CURE}")


class GlobalOptimManager:
    """Holds the options that single parameters have in place of their group's."""

    def __init__(self) -> None:
        self._by_parameter: Any = WeakTensorKeyDictionary()
        self._by_module: WeakKeyDictionary[nn.Module, dict[str, Group]] = WeakKeyDictionary()

    @classmethod
    @cache
    def get_instance(cls) -> GlobalOptimManager:
        return cls()

    def register_parameters(self, params: Any) -> None:
        """Does nothing, since a parameter stays the same object when its module is moved."""

    def override_config(
        self, parameters: Any, key: str | None = None, value: Any = None, key_value_dict: Group | None = None
    ) -> None:
        config = self._hyperparameters(key_value_dict or ({} if key is None else {key: value}))
        for param in [parameters] if isinstance(parameters, Tensor) else parameters:
            self._by_parameter.setdefault(param, {}).update(config)

    def register_module_override(self, module: nn.Module, param_name: str, config: Group) -> None:
        self._by_module.setdefault(module, {})[param_name] = self._hyperparameters(config)

    def overrides(self) -> dict[Tensor, Group]:
        modules = self._by_module.items()
        named = {getattr(module, name): config for module, configs in modules for name, config in configs.items()}
        return {**dict(self._by_parameter.items()), **named}

    @staticmethod
    def _hyperparameters(config: Group) -> Group:
        _check({name: value for name, value in config.items() if name not in _HYPERPARAMETERS})
        return {name: value for name, value in config.items() if name in _HYPERPARAMETERS}


class _Optimizer(Float32Optimizer):
    optimizer_name: str
    _format: tuple[int, bool] = (32, False)  # the bits and the paging that the class's name asks for

    def __init__(self, params: Any, options: Group, **defaults: Any) -> None:
        _check(options)
        if min(defaults["lr"], defaults["eps"], defaults["weight_decay"]) < 0:
            raise ValueError("lr, eps and weight_decay must not be negative.")
        if not all(0 <= beta < 1 for beta in defaults["betas"]):
            raise ValueError(f"Each of {defaults['betas']} must be at least 0, and below 1.")
        super().__init__(params, defaults)
        bits, is_paged = self._format
        is_8_bits, is_paged = 8 in (bits, options.get("optim_bits")), is_paged or options.get("is_paged", False)
        plain.warn_about_memory("bitsandbytes is not installed", is_8_bits, is_paged)

    def prepare_step(self) -> None:
        self._overrides = GlobalOptimManager.get_instance().overrides()

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        name = self.optimizer_name
        for param in params:
            state, dtype = self.state[param], torch.promote_types(param.dtype, torch.float32)
            state1 = self.state_of(param, "state1", dtype, copies=2 if name == "ademamix" else 1)
            state2 = self.state_of(param, "state2", dtype) if name in ("adam", "ademamix") else None
            step = state["step"] = int(state.get("step", 0)) + 1
            config = self._scheduled({**group, **self._overrides.get(param, {})}, step)
            assert param.grad is not None
            plain.update(name, param, param.grad, state1, state2, step, config)

    def _scheduled(self, config: Group, step: int) -> Group:
        return config

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        states = {index: {**state, **state.get(_NESTED, {})} for index, state in state_dict["state"].items()}
        for state in states.values():
            state.pop(_NESTED, None)
            plain.dequantize(state)
        super().load_state_dict({**state_dict, "state": states})


class Adam(_Optimizer):
    optimizer_name = "adam"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        _check({"amsgrad": amsgrad}, amsgrad=False)
        super().__init__(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class AdamW(Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class AdEMAMix(_Optimizer):
    optimizer_name = "ademamix"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        mixing = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **mixing)

    def _scheduled(self, config: Group, step: int) -> Group:
        """Warms up ``alpha``, and the half-life of the slow average, linearly."""
        (beta1, beta2, beta3), alpha = config["betas"], config["alpha"]
        if config["t_alpha"]:
            alpha *= min(step / config["t_alpha"], 1)
        if config["t_beta3"]:
            progress = min(step / config["t_beta3"], 1)
            beta3 = min(math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3))), beta3)
        return {**config, "betas": (beta1, beta2, beta3), "alpha": alpha}


class Lion(_Optimizer):
    optimizer_name = "lion"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, eps=0.0, weight_decay=weight_decay)


class RMSprop(_Optimizer):
    optimizer_name = "rmsprop"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        _check({"momentum": momentum, "centered": centered}, momentum=0, centered=False)
        super().__init__(params, options, lr=lr, betas=(alpha, momentum), eps=eps, weight_decay=weight_decay)


class SGD(_Optimizer):
    optimizer_name = "momentum"

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        _check({"dampening": dampening, "nesterov": nesterov}, dampening=0, nesterov=False)
        super().__init__(params, options, lr=lr, betas=(momentum, dampening), eps=0.0, weight_decay=weight_decay)


class Adagrad(_Optimizer):
    optimizer_name = "adagrad"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        given = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        _check(given, lr_decay=0, initial_accumulator_value=0)
        super().__init__(params, options, lr=lr, betas=(0.0, 0.0), eps=eps, weight_decay=weight_decay)


def _variants() -> dict[str, type]:
    """Returns the classes that differ only in their state's format, from ``Adam8bit`` to ``PagedLion32bit``."""
    paged: tuple[type, ...] = (Adam, AdamW, AdEMAMix, Lion)
    return {
        name: type(name, (base,), {"_format": (bits, bool(prefix)), "__module__": __name__})
        for base in (*paged, RMSprop, SGD, Adagrad)
        for prefix in (["", "Paged"] if base in paged else [""])
        for suffix, bits in (("", 32), ("8bit", 8), ("32bit", 32))
        if (name := prefix + base.__name__ + suffix) != base.__name__
    }


globals().update(_variants())
__getattr__ = unserved.names(_RULE, __name__, _CURE, lambda name: name.startswith(("LAMB", "LARS", "PytorchLARS")))
