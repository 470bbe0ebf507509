"""Traces one run of some code, operator by operator, to find which tokens each value depends on.

Each tensor has a shadow: for each element, an int64 with one bit for each token that it may depend on. Code from the
trusted ``libraries`` may route tokens to experts and back. In any other code, the first operator that may mix tokens
raises ``NotPerToken``, before that code can store what it has computed.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from autopatch.parallel.dependence import callers, operators, shadows
from autopatch.parallel.dependence.callers import Place
from autopatch.parallel.dependence.operators import OperatorCall
from autopatch.parallel.dependence.shadows import (
    ARANGES,
    MIXES,
    ONE_DRAW,
    POSITIONAL,
    ROW_INDEX,
    TOKENS,
    NotPerToken,
    Shadows,
    union,
)

if TYPE_CHECKING:
    from torch._ops import OpOverload

POSITIONS = "it works out positions in a way that a shard cannot follow"
STATE = "it keeps statistics of its tokens, or other state"
ONE_FOR_ALL = "it draws one random number for all of its tokens"
_SLICING_OPERATORS = ("slice", "select", "split", "split_with_sizes", "unsafe_split", "unbind", "unfold", "diagonal")
_ABOUT_GRADIENTS = {"requires_grad", "is_grad_enabled", "register_hook", "retain_grad", "grad_fn"}
_FETCHES_WEIGHTS = ("torch.distributed.", "deepspeed.", "accelerate.hooks")


def _is_alias(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(torch._C._is_alias_of(tensor, other) for other in others)  # type: ignore[attr-defined]


class Tracker(TorchDispatchMode):
    """Propagates shadows through every operator inside ``tracking``.

    Call ``mark`` on the inputs before that, and ``require`` on the outputs afterwards.
    """

    def __init__(self, table: Shadows, libraries: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shadows, self._libraries = table, libraries
        self.is_paused = False
        self.routes_tokens = False  # whether tokens were sorted or selected, as in MoE routing
        self.branches = False  # whether Python has read a value that depends on the tokens
        self.code: dict[CodeType, dict[str, Any]] = {}  # each function that led to an operator, with its globals
        self.has_foreign_code = False  # whether any of them is outside torch and the trusted libraries
        self.numbers: defaultdict[Place, set[str]] = defaultdict(set)  # by line, the Python scalars given to operators
        self.counts: dict[Place, tuple[int, int]] = {}  # by line, the shadow bit and the length of each arange
        self.plain_counts: set[Place] = set()  # the aranges over the tokens, with step 1 and 32 bits or more
        self.positions: list[Tensor] = []  # integer inputs such as position ids, whose maximum differs on a shard
        self.inputs: list[Tensor] = []  # the tensors of tokens that the code was given
        self.writes_inputs = False
        self.multiplies = False  # whether it has run a matrix product or a convolution
        self._reached = 0  # the shadow bits of everything given to ``require``
        self._top: FrameType | None = None  # the frame that started the trace

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Traces the code in the ``with`` block."""
        self._top = sys._getframe(2)
        try:
            with callers.HostAccessMode(self), self:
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
        """Marks ``tensor`` as an input in which each token along ``dim`` depends on itself alone, and returns it."""
        with self.paused():
            self.shadows.put(tensor, shadows.of_tokens(tensor.shape, dim))
        return tensor

    def has_tokens(self, tensor: Tensor) -> bool:
        with self.paused():
            return (shadow := self.shadows.known(tensor)) is not None and bool(union(shadow) & TOKENS)

    def require(self, tensor: Tensor, dim: int | None) -> None:
        """Raises ``NotPerToken`` unless each token along ``dim`` depends on itself alone.

        With a ``dim`` of None, the tensor must not depend on any token.
        """
        with self.paused():
            shadow = self.shadows.of(tensor)
            bits = union(shadow if dim is None else shadow & ~shadows.of_tokens(tensor.shape, dim))
        for flags, cause in (
            (TOKENS, MIXES),
            (POSITIONAL | ROW_INDEX, "its result for a token depends on where in its input the token is"),
            (shadows.UNWRITTEN, "a kernel outside torch's operators computes its result"),
            (ONE_DRAW, ONE_FOR_ALL),
        ):
            if bits & flags:
                raise NotPerToken(cause)
        self._reached |= bits

    def counts_in_results(self) -> dict[Place, int]:
        """Returns, by line, the length of each ``arange`` that a tensor given to ``require`` depends on."""
        return {place: length for place, (bit, length) in self.counts.items() if bit & self._reached}

    def is_state(self, module: nn.Module, values: list[Any]) -> bool:
        """Says whether ``values``, which the run has stored in the module's attributes, could differ on a shard."""
        if type(module).__module__.partition(".")[0] not in ("torch", *self._libraries):
            return True
        return any(isinstance(leaf, Tensor) and self.has_tokens(leaf) for leaf in tree_leaves(values))

    def is_library(self) -> bool:
        """Says whether the code that is running belongs to a trusted library."""
        return self._is_library(callers.nearest())

    def _is_library(self, frame: FrameType) -> bool:
        above = self._top
        while above is not None and above is not frame:  # a layer of torch's own modules has no frame in the trace
            above = above.f_back
        return above is not None or callers.package_of(frame) in self._libraries

    def note_host_read(self, is_library: bool) -> None:
        if not is_library:
            raise NotPerToken("it reads values of its tokens on the host, or picks tokens by them")
        self.branches = True

    def note_token_slice(self, is_all: bool = False) -> None:
        if not (self.is_library() and (self.routes_tokens or self.branches or is_all)):
            raise NotPerToken("it treats some positions differently from others")

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # the subclass dispatches again, with plain tensors
        call = OperatorCall(operator, args, kwargs or {}, self.shadows)
        is_library, fetches_weights = self._inspect_stack()
        has_shadows = any(self.shadows.known(operand) is not None for operand in call.operands)
        # A library may clamp a weight in place: that is idempotent, so the extra run does no harm.
        if not has_shadows and (fetches_weights or (is_library and operator.overloadpacket is torch.ops.aten.clamp_)):
            return operator(*args, **call.kwargs)
        if has_shadows and operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator.decompose(*args, **call.kwargs)
        was_paused, self.is_paused = self.is_paused, True
        try:
            self._guard(call, is_library)
            call.output = operator(*args, **call.kwargs)
            self._propagate(call, is_library)
        finally:
            self.is_paused = was_paused
        return call.output

    def _inspect_stack(self) -> tuple[bool, bool]:
        """Records the calling functions. Returns whether the caller is trusted, and whether it fetches weights."""
        frame: FrameType | None = sys._getframe(2)
        nearest, fetches_weights = callers.nearest(), False
        while frame is not None and frame is not self._top:
            module, code = str(frame.f_globals.get("__name__")), frame.f_code
            fetches_weights |= module.startswith(_FETCHES_WEIGHTS) and "checkpoint" not in module
            if code not in self.code and not module.startswith(
                ("autopatch.", "torch._", "torch.autograd", "torch.utils")
            ):
                self.code[code] = frame.f_globals
                if callers.package_of(frame) not in (*self._libraries, *callers.PASS_THROUGH):
                    self.has_foreign_code = True
                    is_function = frame.f_back and frame.f_back.f_globals.get("__name__") == "torch.autograd.function"
                    if is_function or _ABOUT_GRADIENTS.intersection(code.co_names):
                        raise NotPerToken("it has code of its own for gradients, which may mix tokens")
            frame = frame.f_back
        return self._is_library(nearest), fetches_weights

    def _guard(self, call: OperatorCall, is_library: bool) -> None:
        """Raises ``NotPerToken`` before an operator runs, if it would change state or behave differently on a shard."""
        if "batch_norm" in call.name and call.arguments.get("training"):  # its schema hides that it updates statistics
            raise NotPerToken(MIXES)
        changes_values = torch.Tag.inplace_view not in call.operator.tags
        if changes_values and not all(map(self.shadows.was_created, call.written())):
            raise NotPerToken(STATE)
        self.writes_inputs |= any(_is_alias(tensor, self.inputs) for tensor in call.written())
        if call.operator.namespace in ("c10d", "_c10d_functional"):
            raise NotPerToken("it communicates with other ranks")
        if call.name in ("max", "amax") and any(call.args[0] is given for given in self.positions):
            raise NotPerToken(POSITIONS)
        if call.name in ("local_scalar_dense", "equal", "is_nonzero"):
            if any(union(call.shadow_of(operand)) for operand in call.operands):
                self.note_host_read(is_library)
        elif call.name in _SLICING_OPERATORS and self.shadows.known(tensor := call.args[0]) is not None:
            dims = [call.arguments[name] for name in ("dim", "dimension", "dim1", "dim2") if name in call.arguments]
            is_cut = any(call.is_token_axis(tensor, dim) for dim in dims)
            if is_cut and (call.name != "slice" or call.operator(*call.args, **call.kwargs).shape != tensor.shape):
                # What is left after all tokens is empty on a shard too.
                is_rest = call.name == "slice" and call.arguments["start"] == tensor.size(dims[0])
                self.note_token_slice(is_all=is_rest)

    def _propagate(self, call: OperatorCall, is_library: bool) -> None:
        """Sets the shadows of an operator's results, after it has run."""
        results, rule = call.results or list(call.written()), operators.rule_for(call)
        if call.name == "lift_fresh":  # torch.tensor(...)
            self.numbers[callers.place()].add(repr(call.args[0].flatten()[:64].tolist()))
            self.shadows.put(call.args[0], None)
        if call.operator.is_view or torch.Tag.inplace_view in call.operator.tags or not results:
            return
        if call.name == "unsafe_view":
            return
        if call.name == "arange":
            self.shadows.put(results[0], self._arange_shadow(results[0]))
            return
        self._note_numbers(call, rule, is_library)
        self.multiplies |= rule in operators.PRODUCTS

        is_random = torch.Tag.nondeterministic_seeded in call.operator.tags
        is_plain = not any(
            self.shadows.known(x) is not None or union(call.shadow_of(x)[(slice(1),) * x.dim()]) for x in call.operands
        )
        if is_plain and not is_random and not self._needs_shadow(rule, results):
            for result in results:
                self.shadows.put(result, None)
            return
        found = rule(call)
        if call.routes_tokens:
            if not is_library:
                raise NotPerToken("it sorts or picks its tokens")
            # Position ids count from the start of the whole sequence.
            if any(_is_alias(operand, self.positions) for operand in call.operands[1:]):
                raise NotPerToken(POSITIONS)
            self.routes_tokens = True
            self.branches |= call.name == "nonzero"
        for result, shadow in zip(results, found if isinstance(found, list) else [found] * len(results), strict=True):
            if shadow.dim() > result.dim():  # such as a dropout mask that is packed into bits
                shadow = shadows.scalar(union(shadow))
            if is_random and not self.routes_tokens and not any(map(self.shadows.is_token_sized, results[0].shape)):
                shadow = shadow | ONE_DRAW
            elif rule is operators.unknown and not union(shadow) and not is_random:
                shadow = shadow | POSITIONAL * any(map(self.shadows.is_token_sized, result.shape))
            self.shadows.put(result, shadow)
            if not is_library and shadows.is_mixed(shadow) and not (is_random and result is not results[0]):
                raise NotPerToken(MIXES)

    def _needs_shadow(self, rule: operators.ShadowRule, results: list[Tensor]) -> bool:
        """Says whether results that come from weights or constants alone still need a shadow.

        A shadow of zeros says that a result is the same for each token. Without one, a token-sized result would count
        as a table of positions.
        """
        is_token_sized = any(self.shadows.is_token_sized(size) for result in results for size in result.shape)
        if rule in (operators.constant, operators.unwritten):
            return is_token_sized or self.routes_tokens or self.branches
        return is_token_sized and rule is not operators.unknown

    def _note_numbers(self, call: OperatorCall, rule: operators.ShadowRule, is_library: bool) -> None:
        """Records an operator's Python scalars. Any that differ between two traces depend on the length."""
        if not (is_library and (self.routes_tokens or self.branches)):
            values = (
                call.arguments.values()
                if rule is operators.pointwise
                else map(call.arguments.get, ("fill_value", "s", "value"))
            )
            if numbers := [value for value in values if isinstance(value, int | float)]:
                self.numbers[callers.place()].add(repr(numbers))

    def _arange_shadow(self, numbers: Tensor) -> Tensor:
        """Records a call of ``arange``, and returns the shadow of its result."""
        place = callers.place()
        bit = self.counts[place][0] if place in self.counts else ARANGES[min(len(self.counts), len(ARANGES) - 1)]
        self.counts[place] = bit, len(numbers)
        if not self.routes_tokens and not self.branches:
            self.numbers[place].add(repr(start := numbers[:2].tolist()))
            if len(numbers) == self.shadows.length and start[1] - start[0] == 1 and numbers.itemsize >= 4:
                self.plain_counts.add(place)
        return shadows.of_tokens(numbers.shape, 0) | bit if len(numbers) == self.shadows.length else shadows.scalar(bit)
