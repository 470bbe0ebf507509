"""Follows one run of some code, operator by operator.

A library's code is trusted to route tokens to experts and back. In any other code the first doubtful step ends the
run, before that code can keep what it has computed.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from autopatch.parallel.dependence import callers, operators, shadows
from autopatch.parallel.dependence.callers import Place
from autopatch.parallel.dependence.operators import Step
from autopatch.parallel.dependence.shadows import COUNTS, MIXES, ONE_DRAW, PLACED, ROW, TOKENS, Doubt, Shadows, union

POSITIONS = "it works out positions in a way that a shard cannot follow"
STATE = "it keeps statistics of its tokens, or other state"
ONE_FOR_ALL = "it draws one random number for all of its tokens"
_PARTS = ("slice", "select", "split", "split_with_sizes", "unsafe_split", "unbind", "unfold", "diagonal")
_ABOUT_GRADIENTS = {"requires_grad", "is_grad_enabled", "register_hook", "retain_grad", "grad_fn"}
_FETCHES_WEIGHTS = ("torch.distributed.", "deepspeed.", "accelerate.hooks")


class Tracker(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, table: Shadows, libraries: Collection[str]) -> None:
        super().__init__()
        self.shadows, self._libraries = table, libraries
        self.is_paused = False
        self.routes = False  # whether tokens were sorted or picked
        self.branches = False  # whether the host has read something of the tokens
        self.code: dict[CodeType, dict[str, Any]] = {}  # all that has called an operator, with its globals
        self.has_foreign_code = False
        self.numbers: defaultdict[Place, set[str]] = defaultdict(set)  # the plain ones that went into arithmetic
        self.counts: dict[Place, tuple[int, int]] = {}  # the bit and the length of each arange
        self.plain_counts: set[Place] = set()  # those that count the tokens, in steps of 1 and in a wide type
        self.positions: list[Tensor] = []
        self._reached = 0
        self._top: Any = None

    @contextmanager
    def following(self) -> Iterator[None]:
        self._top = sys._getframe(2)
        try:
            with callers.BesideOperators(self), self:
                yield
        finally:
            self._top = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with _disable_current_modes():
                yield
        finally:
            self.is_paused = was_paused

    def mark(self, tensor: Tensor, dim: int) -> Tensor:
        """Each of its tokens depends on itself."""
        with self.paused():
            self.shadows.put(tensor, shadows.of_tokens(tensor.shape, dim))
        return tensor

    def has_tokens(self, tensor: Tensor) -> bool:
        with self.paused():
            return (shadow := self.shadows.known(tensor)) is not None and bool(union(shadow) & TOKENS)

    def require(self, tensor: Tensor, dim: int | None) -> None:
        """That each token along this dimension depends on itself alone. Without one, that nothing depends on any."""
        with self.paused():
            shadow = self.shadows.of(tensor)
            bits = union(shadow if dim is None else shadow & ~shadows.of_tokens(tensor.shape, dim))
        for flags, cause in (
            (TOKENS, MIXES),
            (PLACED | ROW, "its result for a token depends on where in its input the token is"),
            (shadows.UNWRITTEN, "a kernel outside torch's operators computes its result"),
            (ONE_DRAW, ONE_FOR_ALL),
        ):
            if bits & flags:
                raise Doubt(cause)
        self._reached |= bits

    def counts_in_results(self) -> dict[Place, int]:
        """The length of each ``arange`` that has gone into what was required."""
        return {place: length for place, (bit, length) in self.counts.items() if bit & self._reached}

    def is_state(self, module: nn.Module, values: list[Any]) -> bool:
        """Whether these, which the run has put into the module's attributes, could differ on a shard."""
        if type(module).__module__.partition(".")[0] not in ("torch", *self._libraries):
            return True
        return any(isinstance(leaf, Tensor) and self.has_tokens(leaf) for leaf in tree_leaves(values))

    def is_library(self) -> bool:
        return self._is_library(callers.nearest())

    def _is_library(self, frame: Any) -> bool:
        above = self._top
        while above is not None and above is not frame:  # code that is made of torch's own modules has no frame
            above = above.f_back
        return above is not None or callers.package_of(frame) in self._libraries

    def reads_on_host(self, is_library: bool) -> None:
        if not is_library:
            raise Doubt("it reads values of its tokens on the host, or picks tokens by them")
        self.branches = True

    def takes_some_tokens(self, is_all: bool = False) -> None:
        if not (self.is_library() and (self.routes or self.branches or is_all)):
            raise Doubt("it treats some positions differently from others")

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass comes back with plain tensors
        step = Step(operator, args, kwargs or {}, self.shadows)
        is_library, fetches_weights = self._look_up_the_stack()
        has_shadows = any(self.shadows.known(operand) is not None for operand in step.operands)
        # To clamp a weight twice is to clamp it once.
        if not has_shadows and (fetches_weights or (is_library and operator.overloadpacket is torch.ops.aten.clamp_)):
            return operator(*args, **step.kwargs)
        if has_shadows and operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator.decompose(*args, **step.kwargs)
        was_paused, self.is_paused = self.is_paused, True
        try:
            self._guard(step, is_library)
            step.output = operator(*args, **step.kwargs)
            self._follow(step, is_library)
        finally:
            self.is_paused = was_paused
        return step.output

    def _look_up_the_stack(self) -> tuple[bool, bool]:
        frame: Any = sys._getframe(2)
        nearest, fetches_weights = callers.nearest(), False
        while frame is not None and frame is not self._top:
            module, code = str(frame.f_globals.get("__name__")), frame.f_code
            fetches_weights |= module.startswith(_FETCHES_WEIGHTS) and "checkpoint" not in module
            if code not in self.code and not module.startswith(
                ("autopatch.", "torch._", "torch.autograd", "torch.utils")
            ):
                self.code[code] = frame.f_globals
                if callers.package_of(frame) not in (*self._libraries, *callers.PLUMBING):
                    self.has_foreign_code = True
                    is_function = frame.f_back and frame.f_back.f_globals.get("__name__") == "torch.autograd.function"
                    if is_function or _ABOUT_GRADIENTS.intersection(code.co_names):
                        raise Doubt("it has code of its own for gradients, which may mix tokens")
            frame = frame.f_back
        return self._is_library(nearest), fetches_weights

    def _guard(self, step: Step, is_library: bool) -> None:
        """Before the operator runs."""
        if "batch_norm" in step.name and step.given.get("training"):  # it does not declare what it writes
            raise Doubt(MIXES)
        changes_values = torch.Tag.inplace_view not in step.operator.tags
        if changes_values and not all(map(self.shadows.is_own, step.written())):
            raise Doubt(STATE)
        if step.operator.namespace in ("c10d", "_c10d_functional"):
            raise Doubt("it communicates with other ranks")
        if step.name in ("max", "amax") and any(step.args[0] is given for given in self.positions):
            raise Doubt(POSITIONS)
        if step.name in ("local_scalar_dense", "equal", "is_nonzero"):
            if any(union(step.of(operand)) for operand in step.operands):
                self.reads_on_host(is_library)
        elif step.name in _PARTS and self.shadows.known(tensor := step.args[0]) is not None:
            dims = [step.given[name] for name in ("dim", "dimension", "dim1", "dim2") if name in step.given]
            is_cut = any(step.is_token_axis(tensor, dim) for dim in dims)
            if is_cut and (step.name != "slice" or step.operator(*step.args, **step.kwargs).shape != tensor.shape):
                self.takes_some_tokens()

    def _follow(self, step: Step, is_library: bool) -> None:
        results, rule = step.results or list(step.written()), operators.rule_for(step)
        if step.name == "lift_fresh":  # torch.tensor(...)
            self.numbers[callers.place()].add(repr(step.args[0].flatten()[:64].tolist()))
            self.shadows.put(step.args[0], None)
        if step.operator.is_view or torch.Tag.inplace_view in step.operator.tags or not results:
            return
        if step.name == "unsafe_view":
            return
        if step.name == "arange":
            self.shadows.put(results[0], self._count(results[0]))
            return
        self._note_numbers(step, rule, is_library)

        is_random = torch.Tag.nondeterministic_seeded in step.operator.tags
        is_plain = not any(
            self.shadows.known(x) is not None or union(step.of(x)[(slice(1),) * x.dim()]) for x in step.operands
        )
        if is_plain and not is_random and not self._is_worth_a_shadow(rule, results):
            for result in results:
                self.shadows.put(result, None)
            return
        found = rule(step)
        if step.routes:
            if not is_library:
                raise Doubt("it sorts or picks its tokens")
            self.routes = True
            self.branches |= step.name == "nonzero"
        for result, shadow in zip(results, found if isinstance(found, list) else [found] * len(results), strict=True):
            if shadow.dim() > result.dim():  # such as a dropout mask that is packed into bits
                shadow = shadows.scalar(union(shadow))
            if is_random and not self.routes and not any(map(self.shadows.is_long, results[0].shape)):
                shadow = shadow | ONE_DRAW
            elif rule is operators.unknown and not union(shadow) and not is_random:
                shadow = shadow | PLACED * any(map(self.shadows.is_long, result.shape))
            self.shadows.put(result, shadow)
            if not is_library and shadows.is_mixed(shadow) and not (is_random and result is not results[0]):
                raise Doubt(MIXES)

    def _is_worth_a_shadow(self, rule: operators.Rule, results: list[Tensor]) -> bool:
        """For what comes from weights or from nothing. A shadow of zeros says that it is the same for each token."""
        is_long = any(self.shadows.is_long(size) for result in results for size in result.shape)
        if rule in (operators.constant, operators.unwritten):
            return is_long or self.routes or self.branches
        return is_long and rule is not operators.unknown

    def _note_numbers(self, step: Step, rule: operators.Rule, is_library: bool) -> None:
        if not (is_library and (self.routes or self.branches)):
            values = (
                step.given.values()
                if rule is operators.pointwise
                else map(step.given.get, ("fill_value", "s", "value"))
            )
            if numbers := [value for value in values if isinstance(value, int | float)]:
                self.numbers[callers.place()].add(repr(numbers))

    def _count(self, numbers: Tensor) -> Tensor:
        place = callers.place()
        bit = self.counts[place][0] if place in self.counts else COUNTS[min(len(self.counts), len(COUNTS) - 1)]
        self.counts[place] = bit, len(numbers)
        if not self.routes and not self.branches:
            self.numbers[place].add(repr(start := numbers[:2].tolist()))
            if len(numbers) == self.shadows.length and start[1] - start[0] == 1 and numbers.itemsize >= 4:
                self.plain_counts.add(place)
        return shadows.of_tokens(numbers.shape, 0) | bit if len(numbers) == self.shadows.length else shadows.scalar(bit)
