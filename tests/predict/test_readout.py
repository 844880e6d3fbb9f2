import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge

from fidicl_jax.learners.base import LeaveOneOut
from fidicl_jax.learners.readout import ridge
from fidicl_jax.learners.readout.features import Block
from fidicl_jax.learners.readout.fit import Evidence, ShotWeights, fit_ridge
from fidicl_jax.learners.readout.outliers import OutlierDetector
from fidicl_jax.learners.readout.prototypes import class_means
from fidicl_jax.learners.readout.self_training import SelfTraining
from fidicl_jax.predict.self_check import self_check


@pytest.mark.parametrize("width", [3, 40])
def test_ridge_and_its_leave_one_out_match_scikit_learn(width):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(2, 1, (12, width)), rng.normal(size=(12, 3)), rng.uniform(1, 3, 12)
    solved = ridge.solve(x @ x.T, 0.5 / weights)
    expected = Ridge(0.5).fit(x, y, weights).predict(x)
    np.testing.assert_allclose((x @ x.T @ solved.inverse + solved.base) @ y, expected)
    for i in range(len(x)):
        others = Ridge(0.5).fit(*(np.delete(one, i, 0) for one in (x, y, weights)))
        np.testing.assert_allclose(solved.held_out(y)[i], others.predict(x[i : i + 1])[0])


def blocks(width):
    return [Block(width), Block(width, 0.5), Block(width)]


class World:
    """Three classes, told apart as much as is asked by the states and by the names' scores."""

    def __init__(self, in_states, in_names, seed=0):
        rng = np.random.default_rng(seed)
        self.gold, centres = np.arange(624) % 3, in_states * rng.normal(size=(3, 60))
        self.features = rng.normal(size=(624, 60)) + centres[self.gold]
        self.scores = rng.normal(size=(624, 3)) + in_names * np.eye(3)[self.gold] + [9, 0, -9]
        self.names = np.roll(centres, in_names < 0, 0) + rng.normal(size=centres.shape)

    def learn(self, rows, labels=None):
        self.labels = np.eye(3, dtype=bool)[self.gold[rows] if labels is None else labels]
        self.evidence = Evidence(self.features[rows], self.scores[rows], self.names, np.zeros(0))
        self.fit = found = fit_ridge(
            self.evidence, blocks(20), self.labels, np.zeros(len(rows), bool)
        )
        logits = found.logits(self.features) + found.name_weight * (
            self.scores - found.name_score_mean
        )
        self.odds = softmax(logits + found.prior_logits, 1)[24:]
        self.right = self.odds.argmax(1) == self.gold[24:]
        return self

    def check(self):
        held_out = LeaveOneOut(self.fit.held_out, self.fit.checked, self.fit.uses_names)
        return self_check(held_out, self.labels, "abc", multi_label=False)


@pytest.mark.parametrize(("in_states", "in_names"), [(1, 0), (0, 3), (1, -3)])
def test_it_trusts_whichever_of_states_and_names_tells_the_classes_apart(in_states, in_names):
    world = World(in_states, in_names).learn(np.arange(24))
    assert world.right.mean() > 0.9
    assert not in_names or world.fit.uses_names == (in_names > 0)


def test_one_shot_a_class_and_a_class_with_none_go_by_the_names():
    single = World(0.2, 4).learn(np.arange(3))
    assert single.right.mean() > 0.75 and single.check() is None
    lacking = World(0.2, 4).learn(np.flatnonzero(np.arange(24) % 3))
    assert lacking.right[::3].mean() > 0.6


def test_probabilities_and_the_self_check_are_honest():
    worlds = [World(0.3, 0.5, seed).learn(np.arange(24)) for seed in range(20)]
    accuracy = np.array([world.right.mean() for world in worlds])
    assert 0.6 < accuracy.mean() < 0.9
    assert np.mean([w.odds.max(1).mean() for w in worlds]) == pytest.approx(
        accuracy.mean(), abs=0.06
    )
    low, high = np.array([world.check().interval for world in worlds]).T
    assert ((low <= accuracy) & (accuracy <= high)).mean() >= 0.8
    noise = [World(0, 0, seed).learn(np.arange(24)).check().near_chance for seed in range(20)]
    assert np.mean(noise) >= 0.8


def test_the_self_check_finds_a_wrong_label():
    labels = np.arange(24) % 3
    labels[6] = 1
    check = World(1, 0).learn(np.arange(24), labels).check()
    assert [suspect[:3] for suspect in check.suspects] == [(7, "b", "a")]
    assert check.confused == [("b", "a", 1)] and not check.near_chance
    assert (check.recall["b"], check.precision["a"]) == pytest.approx((8 / 9, 7 / 8))


def test_the_votes_are_what_the_prediction_is_made_of():
    world = World(1, -3).learn(np.arange(24))
    votes = ShotWeights(world.fit, world.evidence)(world.features[24:30])
    logits = world.fit.logits(world.features[24:30])
    np.testing.assert_allclose(votes @ world.labels, logits / logits.sum(1)[:, None], atol=1e-4)


def test_a_narrow_block_counts_by_its_share_and_not_by_its_width():
    rng, gold = np.random.default_rng(0), np.arange(324) % 3
    telling = 4 * np.eye(3)[gold] + rng.normal(size=(324, 3))
    features = np.hstack([rng.normal(size=(324, 2000)), telling])
    evidence = Evidence(features[:24], np.zeros((24, 3)), features[:3], np.zeros(0))

    def accuracy(*blocks):
        found = fit_ridge(evidence, blocks, np.eye(3, dtype=bool)[gold[:24]], np.zeros(24, bool))
        return (found.logits(features[24:]).argmax(1) == gold[24:]).mean()

    assert accuracy(Block(2000), Block(3)) > 0.95
    assert accuracy(Block(2003)) < 0.7 and accuracy(Block(2000), Block(3, share=1e-4)) < 0.5
    detector = OutlierDetector(features[:24], [Block(2000), Block(3)])
    assert detector(features[24:]).mean() < 0.1
    assert detector(features[24:25] + 100 * (np.arange(2003) >= 2000))


@settings(max_examples=40)
@given(
    gold=st.lists(st.integers(0, 3), min_size=1, max_size=12),
    spread=st.sampled_from([0, 1e-7, 1, 1e4]),
    several=st.booleans(),
)
def test_any_shots_give_finite_scores(gold, spread, several):
    rng, count = np.random.default_rng(0), len(gold)
    features = (1 + spread * rng.normal(size=(count + 5, 24))).astype(np.float32)
    evidence = Evidence(features[:count], np.zeros((count, 4)), features[-4:], np.zeros(0))
    labels, repeated = np.eye(4, dtype=bool)[gold], np.zeros(count, bool)
    found = fit_ridge(evidence, blocks(8), labels, repeated, multi_label=several)
    assert np.isfinite(found.logits(rng.normal(size=(2, 24)))).all()
    assert np.isfinite(found.held_out).all()


def with_vectors(world, vectors, shots=24, unlabelled=0):
    """Fits to the world's T5 and a block of other vectors, and returns the fit and its accuracy."""
    features = np.hstack([world.features, vectors])
    names = np.hstack([world.names, np.full((3, vectors.shape[1]), np.nan)])
    others = (features[-unlabelled:], world.scores[-unlabelled:]) if unlabelled else ()
    evidence = Evidence(features[:shots], world.scores[:shots], names, np.zeros(0), *others)
    both = [*blocks(20), Block(vectors.shape[1], source="vectors")]
    found = fit_ridge(
        evidence, both, np.eye(3, dtype=bool)[world.gold[:shots]], np.zeros(shots, bool)
    )
    return found, (found.logits(features[shots:]).argmax(1) == world.gold[shots:]).mean()


def test_each_source_is_weighed_by_the_left_out_shots():
    telling, noise = World(1, 0, seed=1).features, World(0, 0, seed=2).features
    found, accuracy = with_vectors(World(0, 0), telling)
    assert found.source_shares["the T5"] < 0.2 and accuracy > 0.95
    found, accuracy = with_vectors(World(1, 0), noise)
    assert found.source_shares["the T5"] > 0.8 and accuracy > 0.95


def test_a_text_far_from_every_class_is_not_trusted():
    world = World(1, 0)
    found, _ = with_vectors(world, World(1, 0, seed=1).features)
    near = np.hstack([world.features, World(1, 0, seed=1).features])[24:]
    far = np.hstack([World(0, 0, seed=3).features, World(0, 0, seed=4).features])
    assert np.median(found.trust(near)) > 0.9 and np.median(found.trust(far)) < 0.1


def test_unlabelled_rows_help_unless_the_left_out_shots_do_worse_with_them():
    def gain(seed):
        world, vectors = World(0.3, 0, seed), World(0.3, 0, seed + 50).features
        return with_vectors(world, vectors, 12, 300)[1] - with_vectors(world, vectors, 12)[1]

    assert np.mean([gain(seed) for seed in range(8)]) > 0.03

    rng, targets = np.random.default_rng(0), np.eye(2)[np.arange(24) % 2]
    points = 2 * np.eye(2, 6)[np.arange(224) % 2] + rng.normal(size=(224, 6)) / 2

    def helps(sign):
        guesses = 9 * sign * np.eye(2)[np.arange(200) % 2]
        training = SelfTraining(
            points @ points.T, targets, np.ones(24), 0.2, lambda _: guesses, False
        )
        return training.helps(
            np.ones(24, bool), lambda x: -log_softmax(9 * x, 1)[targets > 0].sum()
        )

    assert helps(1) and not helps(-1)


def test_left_out_cosines_are_those_to_the_means_of_the_other_shots():
    rng, members = np.random.default_rng(0), np.eye(3)[np.arange(12) % 3]
    points, scale = rng.normal(size=(12, 5)).astype(np.float32), rng.uniform(1, 2, 5)
    found = class_means(points, members, 12, scale).held_out
    for shot in range(12):
        others = class_means(np.delete(points, shot, 0), np.delete(members, shot, 0), 0, scale)
        np.testing.assert_allclose(found[shot], points[shot] @ others.weights, atol=1e-4)
