"""The ring's plan at sizes that no test can run, and the figures that the docs calculate for them."""

import re

import pytest

from autopatch.parallel import spans
from autopatch.parallel.ring import default_size, plan
from autopatch.parallel.split import even_ranges
from support import ROOT

TOKENS, RANKS, NODE = 2**20, 64, 8
HEADS, KEY_HEADS, HEAD_DIM, BYTES = 32, 8, 128, 2


def causal(*edges):
    sequences = [range(start, stop) for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    return plan.Visibility(tuple(plan.Segment(range(1), span, span) for span in sequences), edges[-1], 0)


def documented_rows():
    page = (ROOT / "docs" / "context-parallel-methods.md").read_text()
    rows = re.findall(r"^\| \**(\d+)\** \| (\d+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|", page, re.M)
    assert [int(row[0]) for row in rows] == [1, 2, 4, 8, 16, 32, 64]
    return rows


@pytest.mark.parametrize("row", documented_rows(), ids=lambda row: row[0])
def test_the_table_for_a_million_tokens_is_what_the_plan_sends(row):
    size, width = int(row[0]), int(row[1])
    assert size * width == RANKS
    held, visibility = tuple((span,) for span in even_ranges(TOKENS, RANKS)), causal(0, TOKENS)
    places = plan.places(held, size, visibility)
    assert len({visibility.work(place) for place in places}) == 1

    # For one rank's heads of one token.
    query, output = max(HEADS // width, 1) * HEAD_DIM, HEADS / width * HEAD_DIM
    keys = max(KEY_HEADS // width, 1) * 2 * HEAD_DIM
    moved = passed = between_nodes = 0
    for rank in range(RANKS):
        for other in set(range(RANKS)) - {rank}:
            count = spans.count(spans.clipped(places[other // width], held[rank][0]))
            moved += (elements := count * 3 * (query + keys + output))
            between_nodes += elements * (rank // NODE != other // NODE)
        for distance, step in enumerate(plan.steps(places, rank // width, visibility)):
            passed += (elements := spans.count(step.sent) * 4 * keys)
            between_nodes += elements * (rank // NODE != (rank + distance * width) % RANKS // NODE)
    saved = TOKENS // size * (query + keys) * RANKS
    found = [f"{BYTES * count / RANKS / 1e9:.2f}" for count in (moved, passed, between_nodes, saved)]
    assert found == list(row[2:])


def test_a_batch_of_long_and_short_sequences_is_balanced():
    edges = [0, 300_000, *range(301_000, 700_000, 1000), 700_000, 900_001, *range(910_000, TOKENS, 7000), TOKENS]
    held, visibility = tuple((span,) for span in even_ranges(TOKENS, RANKS)), causal(*edges)
    for size in (2, 8, 64):
        work = [visibility.work(place) for place in plan.places(held, size, visibility)]
        assert sum(work) == sum(len(part.queries) * (len(part.queries) + 1) // 2 for part in visibility.segments)
        assert max(work) < 1.05 * sum(work) / size


def test_the_default_ring_leaves_every_rank_equally_many_heads():
    sizes = {(8, 32): 1, (2, 9): 2, (4, 1): 4, (8, 28): 2, (64, 32): 2, (6, 4): 3}
    assert {given: default_size(*given) for given in sizes} == sizes
