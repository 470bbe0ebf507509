"""The pack kernels-heap, by the resident size of the process and by the kernel's record of its mappings."""

import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

MIB = 2**20
MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")

pytestmark = [
    pytest.mark.patched(library="torch"),
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the rules tune glibc"),
]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def leave_holes(size):
    """Frees nine in ten of many heap blocks, and returns the rest, which keep the heap from shrinking."""
    return [bytearray(b"x") * 100_000 for _ in range(size // 100_000)][::-10]


@pytest.mark.patched(alone=True)
def test_holes_are_given_back_in_forward_and_in_backward_but_only_at_a_new_peak():
    inputs, weight = torch.ones(1024, 4, requires_grad=True), torch.ones(256, 4)
    outputs, kept = [], []

    def freed_by(action, holes):
        kept.append(leave_holes(holes))
        before = resident()
        action()
        return before - resident()

    assert freed_by(lambda: F.linear(inputs[:8], weight), 200 * MIB) < 20 * MIB  # a small layer does not look
    assert freed_by(lambda: outputs.append(F.linear(inputs, weight)), 0) > 150 * MIB
    assert freed_by(lambda: outputs[0].sum().backward(), 200 * MIB) > 150 * MIB
    assert freed_by(lambda: F.linear(inputs, weight), 40 * MIB) < 20 * MIB
    assert torch.equal(inputs.grad, torch.full((1024, 4), 256.0))


def asks_for_huge_pages(tensor):
    is_its_mapping = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(edge, 16) for edge in first.split("-"))
            is_its_mapping = start <= tensor.data_ptr() < end
        elif first == "VmFlags:" and is_its_mapping:
            return "hg" in rest


@pytest.mark.skipif(not MODES.exists() or "[madvise]" not in MODES.read_text(), reason="no huge pages on request")
@pytest.mark.parametrize(
    "expected", [True, pytest.param(False, marks=pytest.mark.patched(env={"THP_MEM_ALLOC_ENABLE": "0"}))]
)
def test_large_tensors_ask_for_huge_pages_unless_the_user_says_otherwise(expected):
    assert asks_for_huge_pages(torch.empty(16 * MIB)) is expected
