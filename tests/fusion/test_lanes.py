import threading

import pytest

from fidicl_jax.fusion import lanes
from tests.fusion.cases import assert_close, engine_for, score


@pytest.mark.parametrize("count", [1, 2])
def test_results_keep_their_order_and_little_is_read_ahead(count):
    read = []
    batches = (read.append(number) or number for number in range(20))
    for number, (batch, result) in enumerate(lanes.run(lambda x: -x, batches, count)):
        assert (batch, result) == (number, -number)
        assert len(read) <= number + 1 + count


def test_a_failure_reaches_the_caller_and_leaves_no_thread():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(lanes.on_threads(lambda x: 1 / x, range(9), 2))
    assert threading.active_count() == before


def test_reading_ahead_changes_no_score(checkpoint):
    engine = engine_for(checkpoint, batch_bytes=1)
    engine.reads_ahead = True
    assert_close(
        score(checkpoint, "fid-ensemble", engine=engine), score(checkpoint, "fid-ensemble")
    )
