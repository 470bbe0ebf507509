"""The size of the ring is checked before the script starts."""

import pytest

from autopatch.base.errors import UsageError
from autopatch.table.options import Options
from autopatch.table.table import Table


def table(cp, size):
    return Table(Options(cp=cp, settings={"cp_ring": size}))


@pytest.mark.parametrize(
    ("cp", "size", "message"),
    [(8, "3", r"must divide --cp, which is 8 \(1, 2, 4, 8\)"), (2, "4", "must divide"), (2, "-1", "negative")],
)
def test_a_size_that_does_not_fit(cp, size, message):
    with pytest.raises(UsageError, match=f"cp_ring={size}: .*{message}"):
        table(cp, size)


def test_without_cp_it_is_left_for_a_megatron_scripts_own_size():
    assert table(1, "4").settings["cp_ring"] == 4
