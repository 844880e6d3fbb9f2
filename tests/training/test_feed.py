from contextlib import closing
from itertools import islice

import jax
import numpy as np
import psutil
import pytest

from fidicl_jax.data.episodes import Sampler
from fidicl_jax.model import sharding
from fidicl_jax.training import feed
from tests import stores
from tests.training import cases


def test_another_process_prepares_the_same_updates_and_may_die(checkpoint, tmp_path, recwarn):
    settings, store = cases.settings(), stores.small_store(tmp_path, checkpoint.tokenizer)
    sampler = Sampler(store, "many", shots=settings.shots, queries=settings.queries, seed=0)
    trainer = cases.trainer_for(
        checkpoint.tokenizer, checkpoint.model.config, settings, sharding.make_mesh()
    )
    before = set(psutil.Process().children())
    with closing(feed.updates(trainer, sampler, 7)) as updates:
        found = list(islice(updates, 3))
        (helper,) = set(psutil.Process().children()) - before
        helper.terminate()  # as a scheduler does, which it outlives
        found += islice(updates, 50)
        assert not any(update.episodes for update in found) and not recwarn
        helper.kill()
        with pytest.warns(match="goes on without it"):
            found += islice(updates, 50)
    assert found[-1].episodes
    for step, update in enumerate(found, 7):
        expected = trainer.pack(feed.draw(sampler, settings.count, step))
        assert update[2:] == expected._replace(tasks=["many"] * settings.count)[2:]
        jax.tree.map(np.testing.assert_array_equal, update.batches, expected.batches)
    assert set(psutil.Process().children()) == before
