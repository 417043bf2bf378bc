import numpy as np
import pytest

from migload.load.schedules.shares import first_chain_id, picks

IDS = (first_chain_id(7, "first") + np.arange(100_000)).astype(np.uint64)


def test_a_chain_is_picked_alike_by_itself_and_among_many():
    assert [picks("step", 0.6, int(one)) for one in IDS[:500]] == picks("step", 0.6, IDS[:500]).tolist()
    assert picks("step", 1.0, IDS).all()


def test_picks_do_not_depend_on_neighbours_other_steps_or_other_seeds():
    own = picks("a", 0.3, IDS)
    assert own.mean() == pytest.approx(0.3, abs=0.005)
    other_seed = (first_chain_id(8, "first") + np.arange(len(IDS))).astype(np.uint64)
    for other in (np.roll(own, 1), np.roll(own, 2), picks("b", 0.3, IDS), picks("a", 0.3, other_seed)):
        assert (own & other).mean() == pytest.approx(0.09, abs=0.004)
