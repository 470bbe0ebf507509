"""No GPU has measured the kernels, so on CUDA they wait for --enable. Rules that correct results do not."""

from autopatch.table.options import Options
from autopatch.table.table import Table


def on_for_cuda(prefix, but="-", **options):
    table = Table(Options(**options))
    rules = [rule for name, rule in table.rules.items() if name.startswith(prefix) and not name.startswith(but)]
    return {not table.why_not_on("cuda", rule) for rule in rules}


def test_every_kernel_is_off_on_cuda():
    assert on_for_cuda("kernels", "kernels-memory") == {False}


def test_cheap_recomputation_is_on_as_it_is_no_kernel_and_confirms_its_own_results():
    assert on_for_cuda("kernels-memory") == {True}


def test_enable_turns_the_kernels_on():
    assert on_for_cuda("kernels", enable=("kernels*",)) == {True}


def test_megatrons_corrections_stay_on():
    assert on_for_cuda("megatron", "megatron-fallbacks.muon") == {True}  # a GPU has Triton
