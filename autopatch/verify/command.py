"""Runs a script with only the rules that it needs (the baseline) and with all rules, and compares the two.

If they differ, further runs rule out non-determinism and rounding, and then bisect the *suspects*: the speed-only
rules, context parallelism and the user's own rules.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import tempfile
from itertools import accumulate

from autopatch.base import process
from autopatch.base.errors import UsageError
from autopatch.hardware import devices
from autopatch.table.options import switched_off
from autopatch.table.table import Table
from autopatch.verify import results, search
from autopatch.verify.results import PRECISIONS, Result
from autopatch.verify.table import side_by_side
from autopatch.verify.trials import CONTEXT_PARALLEL, Trials, suspects_in

AGREE, DIFFER, NO_VERDICT = 0, 1, 2
_MARGIN = 3  # a widened tolerance is this many times the difference that rounding noise alone causes


def run(table: Table, python: list[str], words: list[str], steps: int, ranks: int, keep: tuple[str, ...]) -> int:
    """Verifies the script and its arguments in ``words``, and returns ``AGREE``, ``DIFFER`` or ``NO_VERDICT``."""
    if switched_off():
        raise UsageError("AUTOPATCH=0 turns autopatch off, so there is nothing to verify.")
    if "TORCHELASTIC_RUN_ID" in os.environ or (process.world_size() or 1) > 1:
        raise UsageError("verify starts the ranks itself. Run it without a launcher, and give --nproc-per-node N.")
    if ranks % table.cp:
        raise UsageError(f"--cp {table.cp} does not divide --nproc-per-node {ranks}.")
    words = words[1:] if words[0] == "--" else words
    if not words[0].startswith("-") and not os.path.exists(words[0]):
        raise UsageError(f"there is no script {words[0]}.")
    choice = devices.Choice(table.options.device or "auto")
    choice.check()
    if choice.if_known() == "mindspore":
        raise UsageError("verify needs PyTorch, and the device is mindspore.")
    suspects = suspects_in(table, keep)
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, which ends the ranks
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="autopatch-", ignore_cleanup_errors=True) as folder:
        trials = Trials(table, suspects, [*python, *words], ranks, folder)
        return _Verification(trials, suspects, steps, table).run()


class _Verification:
    def __init__(self, trials: Trials, suspects: dict[str, list[str]], steps: int, table: Table) -> None:
        self._trials, self._suspects, self._steps, self._table = trials, suspects, steps, table
        self._own = [name for name, rules in suspects.items() if rules and not table.rules[rules[0]].built_in]
        self._base = trials.run("the rules that the script needs", (), steps)
        precision = PRECISIONS[self._base.precision]
        self._tolerances = [(precision.loss, precision.tensors)] * len(self._base.series)
        self._unit = "step" if self._base.steps else "call"

    def run(self) -> int:
        base = self._base
        if base.failure or not base.series:
            print(self._why_no_base())
            return NO_VERDICT
        full = self._trials.run("all rules", self._suspects, self._steps)
        gaps = results.gaps(base, full)
        if gaps:
            print(side_by_side(base, full, gaps), end="\n\n", flush=True)
        if self._table.cp > 1 and not full.failure:
            print(f"--cp {self._table.cp} split: {'; '.join(sorted(full.split)) or 'nothing'}.", flush=True)
        if not self._difference(full):
            print(self._agreement(full))
            return AGREE
        if not full.failure:
            again = self._trials.run("the first again, to see whether the script repeats itself", (), self._steps)
            if difference := self._difference(again):
                print(
                    "The script is not repeatable by itself, so no rule can be judged.\n"
                    f"A second run with the same rules {difference}.\n"
                    "Seed torch, NumPy and random, fix the order of the data, and do not resume."
                )
                return NO_VERDICT
            if self._is_within_rounding(full):
                print(self._agreement(full))
                return AGREE
        print(f"DIFFERENT: the run with all rules {self._difference(full)}.", flush=True)
        if full.failure:
            print(full.log_tail, flush=True)
        print(self._blame(full))
        return DIFFER

    def _why_no_base(self) -> str:
        base = self._base
        if base.failure:
            hint = f"\nIf it needs a rule of yours, name that: --keep {self._own[0]}" if self._own else ""
            return f"No verdict: with only the rules that it needs, the script {base.failure}.\n{base.log_tail}{hint}"
        cause = f"It was stopped, as {base.cut_short}." if base.cut_short else "It called no model, either."
        return f"No verdict: the script took no optimizer step. {cause}"

    def _not_compared(self, full: Result) -> list[str]:
        base, omissions = self._base, []
        if base.has_dropout:
            omissions.append("dropout, which was off in both runs: a kernel or a shard draws other masks")
        if not base.steps:
            omissions.append(
                f"gradients: the script takes no optimizer step, so {len(base.series)} calls were compared"
            )
        if base.cut_short:
            omissions.append(f"all after {self._unit} {len(base.series)}: the script was stopped, as {base.cut_short}")
        elif len(base.steps) >= self._steps:
            omissions.append(f"all after step {len(base.series)}, such as evaluation and saving (see --steps)")
        if base.steps and all(step.loss is None for step in base.series):
            omissions.append("the loss, which was not seen")
        if unmatched := max((gap.unmatched for gap in results.gaps(base, full)), default=0):
            omissions.append(f"{unmatched} tensors that are in one run only, or have other sizes")
        if self._table.cp > 1:
            for layer, why in sorted(full.not_split):
                omissions.append(f"the split of {layer}{', in some calls' * (layer in full.split)}: {why}")
        if idle := [name for name in self._own if name not in self._active(full)]:
            omissions.append(f"rules of yours that never ran: {', '.join(idle)}")
        return [*omissions, "the rules that the script needs, which both runs had"]

    def _active(self, full: Result) -> list[str]:
        """Returns the suspects that ran in ``full``, or all of them if that is not known."""
        ran = None if full.failure else full.rules_that_ran
        return [name for name, rules in self._suspects.items() if ran is None or not rules or ran.intersection(rules)]

    def _agreement(self, full: Result) -> str:
        names = [f"--cp {self._table.cp}" if name == CONTEXT_PARALLEL else name for name in self._active(full)]
        usual = PRECISIONS[self._base.precision]
        loss, tensors = map(max, zip(*self._tolerances, strict=True))
        limits = f"{loss:.1e} in the loss and {tensors:.1e} in each gradient" if self._base.steps else f"{tensors:.1e}"
        origin = f"the tolerance for {self._base.precision}"
        if (loss, tensors) != (usual.loss, usual.tensors):
            origin = f"wider than {origin}: {_MARGIN} times what rounding the weights does to this script"
        tested = f"The second run added {', '.join(names)}." if names else "The second run added no rule that ran."
        verdict = f"The numbers agree, within {limits} ({origin}). That leaves out:"
        return "\n".join([tested, verdict, *(f"  - {thing}" for thing in self._not_compared(full))])

    def _first_bad_step(self, result: Result) -> int | None:
        pairs = enumerate(zip(results.gaps(self._base, result), self._tolerances, strict=False), 1)
        return next((number for number, (gap, limits) in pairs if gap.exceeds(*limits)), None)

    def _difference(self, result: Result) -> str:
        """Describes how a run differs from the baseline, or returns "" if it is within the tolerances."""
        if result.failure:
            return result.failure
        if number := self._first_bad_step(result):
            gap, limits = results.gaps(self._base, result)[number - 1], self._tolerances[number - 1]
            if not gap.loss <= limits[0]:
                return f"differs at {self._unit} {number}, by {gap.loss:.1e} in the loss (tolerance {limits[0]:.0e})"
            what = f"the gradient ({gap.where})" if self._base.steps else gap.where
            return f"differs at {self._unit} {number}, by {gap.tensors:.1e} in {what} (tolerance {limits[1]:.0e})"
        wanted = len(self._base.series)
        return f"ends after {len(result.series)} {self._unit}s of {wanted}" if len(result.series) < wanted else ""

    def _is_within_rounding(self, full: Result) -> bool:
        """Widens the tolerances by the effect of rounding noise on the weights, and says whether ``full`` is within.

        An MoE router or a top-k can turn a rounding error into a large difference.
        """
        size = PRECISIONS[self._base.precision].rounding
        noisy = self._trials.run("the first again, with the weights rounded another way", (), self._steps, size)
        gaps = results.gaps(self._base, noisy)
        if noisy.failure or len(gaps) != len(self._tolerances):
            return False
        losses, tensors = accumulate((gap.loss for gap in gaps), max), accumulate((gap.tensors for gap in gaps), max)
        self._tolerances = [
            (_widened(limits[0], loss), _widened(limits[1], tensor))
            for limits, loss, tensor in zip(self._tolerances, losses, tensors, strict=True)
        ]
        return not self._difference(full)

    def _blame(self, full: Result) -> str:
        active = self._active(full)
        idle = [name for name in self._suspects if name not in active]
        if not active:
            return "No rule is at fault: both runs had the same rules. The script does not always repeat itself."

        def agrees(on: tuple[str, ...]) -> bool:
            left_out = [name for name in active if name not in on]
            title = f"without {', '.join(left_out)}" if len(left_out) <= len(on) else f"with only {', '.join(on)}"
            return not self._difference(self._trials.run(title, [*on, *idle], self._steps))

        found = search.culprits(active, agrees)
        rules = [name for name in found if name != CONTEXT_PARALLEL]
        split = ("context parallelism", f"--cp 1, on {self._table.cp} times fewer ranks")
        if CONTEXT_PARALLEL in found and self._agrees_without_a_ring(full, rules):
            split = ("ring attention", "--set cp_ring=1")
        names = [split[0] if name == CONTEXT_PARALLEL else f'rule "{name}"' for name in found]
        # An option takes the place of its variable, so what was disabled is named again.
        disabled = ",".join([*(self._table.options.disable or ()), *rules])
        advice = [f"--disable '{disabled}'" if "*" in disabled else f"--disable {disabled}"] * bool(rules)
        advice += [split[1]] * (CONTEXT_PARALLEL in found)
        return f"At fault: {' and '.join(names)}. The numbers agree with:\n  {' '.join(advice)}"

    def _agrees_without_a_ring(self, full: Result, faulty: list[str]) -> bool:
        # A run that failed has not said which method it used.
        if not (full.failure or any("by a ring" in layer for layer in full.split)):
            return False
        on = [name for name in self._suspects if name not in faulty]
        return not self._difference(self._trials.run("with Ulysses alone, and no ring", on, self._steps, cp_ring=1))


def _widened(tolerance: float, noise_difference: float) -> float:
    return max(tolerance, _MARGIN * noise_difference) if math.isfinite(noise_difference) else tolerance
