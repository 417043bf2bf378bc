"""Arrivals that begin sessions, as requests and as records."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from migload.common.arrays import Floats
from migload.load.inputs.blocks import Ints
from migload.results.records import Records
from migload.simulation.seam import TURN, Column


def sessions_of(asks: Mapping[str, Column]) -> Ints | None:
    """For each request, the arrival that began its session. None if each arrival is one request."""
    turn = asks.get(TURN, 0)
    return None if isinstance(turn, int) else np.cumsum(turn == 0) - 1


def in_order(records: Records, sessions: Ints, sent_s: Floats) -> Records:
    """The turns that were sent, by their own times."""
    counts = np.bincount(sessions)
    turn = np.arange(len(sessions)) - (np.cumsum(counts) - counts)[sessions] + 1
    rows = np.flatnonzero(sent_s < np.inf)
    return replace(
        records,
        session=sessions.astype(np.int32),
        turn=turn.astype(np.int16),
        turns=counts[sessions].astype(np.int16),
    ).take(rows[np.argsort(sent_s[rows], stable=True)])
