"""The rings that tests on the NPU run, and what shows that one ran."""

import pytest

import autopatch


def _on(ranks, size, method):
    marks = [pytest.mark.patched(ranks=ranks, options=[f"--cp={ranks}", f"--set=cp_ring={size}"])]
    return pytest.param(method, id=f"{size} by {ranks // size}", marks=marks + [pytest.mark.slow] * (ranks > 2))


# Its parameter is the method's name in the report.
EACH = pytest.mark.parametrize(
    "method",
    [
        *(_on(size, size, f"a ring of {size} ranks") for size in (2, 3, 4)),
        _on(4, 2, "a ring of 2 Ulysses groups of 2 ranks"),
    ],
)


def calls_by(method):
    return sum(entry["fused"] for entry in autopatch.status()["layers"] if entry["layer"].endswith(f"by {method}"))


def assert_fused(counts):
    """Every block went to the fused operator, and to its gradient operator."""
    assert counts.operators["npu_fusion_attention_grad"] >= 2
    assert not [entry for entry in autopatch.status()["fallbacks"] if entry["operator"] == "npu_fusion_attention"]
