"""The cheap all-gathers give what `comm.all_gather` does, in shared memory and over gloo."""

import os
from unittest import mock

import pytest

from engine import comm
from engine.loop.exchange import create_all_gather, create_exchange


def exchange_both_ways():
    rank, found = comm.get_rank(), []
    for shared in "01":
        with mock.patch.dict(os.environ, HOOKLINE_SHARED_MEMORY=shared):
            exchange, all_gather = create_exchange(2), create_all_gather()
        tables = [exchange(bytes([rank, turn])) for turn in range(3)]
        # The second is too long for the exchange, on one rank only.
        lists = [all_gather([rank] * length) for length in (1, 50_000 if rank == 1 else 0, 2)]
        found.append((tables, lists))
        with comm.collectives_disabled(), pytest.raises(RuntimeError, match="cannot start"):
            all_gather([])
    return found


@pytest.mark.parametrize("ranks", [2, 5])
def test_every_rank_gets_all_values_in_rank_order(run_ranks, ranks):
    tables = [b"".join(bytes([rank, turn]) for rank in range(ranks)) for turn in range(3)]
    lists = [
        [[rank] for rank in range(ranks)],
        [[1] * 50_000 if rank == 1 else [] for rank in range(ranks)],
        [[rank, rank] for rank in range(ranks)],
    ]
    assert run_ranks(exchange_both_ways, ranks) == [[(tables, lists)] * 2] * ranks
