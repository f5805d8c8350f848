import pytest

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Trajectory
from longtrail.train.stalls import Stalls
from tests.support import QUESTION

RIGHT, WRONG = Trajectory(QUESTION, [], correct=True, reward=1), Trajectory(QUESTION, [])
LOST = Trajectory(QUESTION, [], lost_to="tool", failure="the provider is down")


def take(*batches):
    stalls = Stalls(max_staleness=2)
    for step, groups in enumerate(batches, 1):
        stalls.check(step, groups)
    stalls.finish()


@pytest.mark.parametrize(("episode", "advice"), [(RIGHT, "too easy"), (WRONG, "Check the answers")])
def test_only_an_unbroken_stretch_with_no_advantage_stops_the_run(episode, advice, capsys):
    flat = [[episode] * 8] * 128
    take(flat, flat, [*flat, [RIGHT, WRONG]], flat, flat)
    assert not capsys.readouterr().err
    take(flat, flat)
    assert advice in capsys.readouterr().err
    with pytest.raises(LongtrailError, match=advice):
        take(flat, flat, flat)


def test_losses_that_outlast_the_batches_of_one_outage_stop_the_run():
    lossy = [[RIGHT, WRONG, LOST]]
    take(*[lossy] * 4, [[RIGHT, WRONG]], *[lossy] * 4)
    with pytest.raises(LongtrailError, match="the provider is down"):
        take(*[lossy] * 5)
