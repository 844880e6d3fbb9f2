import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fidicl_jax.fusion import ridge
from fidicl_jax.predict.readout import fit_state


@pytest.mark.parametrize("width", [3, 40])
def test_ridge_and_its_leave_one_out_match_scikit_learn(width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(2, 1, (12, width)), rng.normal(size=(12, 3))
    fit = ridge.solve(x, y, 0.5)
    np.testing.assert_allclose(x @ fit.weights + fit.intercept, Ridge(0.5).fit(x, y).predict(x))
    for i in range(len(x)):
        others = Ridge(0.5).fit(np.delete(x, i, 0), np.delete(y, i, 0))
        np.testing.assert_allclose(fit.held_out[i], others.predict(x[i : i + 1])[0])


@pytest.mark.parametrize(("in_states", "in_names"), [(1, 0), (0, 3), (1, -3)])
def test_it_trusts_whichever_of_states_and_names_tells_the_classes_apart(in_states, in_names):
    rng = np.random.default_rng(0)
    gold = np.arange(324) % 3
    features = rng.normal(size=(324, 60)) + in_states * rng.normal(size=(3, 60))[gold]
    scores = rng.normal(size=(324, 3)) + in_names * np.eye(3)[gold] + [9, 0, -9]
    state = fit_state(features[:24], scores[:24], gold[:24])
    picks = [state.apply(*query).argmax() for query in zip(features, scores, strict=True)]
    assert np.mean((picks == gold)[24:]) > 0.9


def test_shots_that_are_all_alike_give_even_odds():
    state = fit_state(np.ones((2, 8), np.float32), np.zeros((2, 2)), np.array([0, 1]))
    np.testing.assert_allclose(np.exp(state.apply(np.arange(8.0), np.zeros(2))), 0.5)
