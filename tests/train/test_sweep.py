import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import CCA, DCCANOI, DPCCA, InputError, JaxccaWarning, fit, sweep
from jaxcca.train import loop
from jaxcca.train import sweep as sweeping
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(400)
VIEWS, HELD = (X[:300], Y[:300]), (X[300:], Y[300:])
SMALL = DCCANOI(3, hidden=(16,), linear_start=False)
OPTIONS = {"validation": HELD, "epochs": 6, "batch_size": 50}


@pytest.mark.parametrize("mapped", [False, True])
def test_each_setting_gets_the_result_that_it_gets_alone(mapped, monkeypatch, unrounded):
    """With a mesh, or on an accelerator, the settings go through vmap, which rounds differently."""
    mesh = jax.make_mesh((1,), ("settings",)) if mapped else None
    exact = not mapped and jax.default_backend() == "cpu"
    widths, train = [], loop._train
    monkeypatch.setattr(loop, "_train", lambda runs, *rest: widths.append(len(runs)) or train(runs, *rest))
    model, options = DPCCA(2, hidden=(16,)), OPTIONS | {"validation": (*HELD, Z[300:]), "patience": 2}
    grid = [
        {"learning_rate": [1e-3, 1e-2], "rho": [0.5], "seed": [0]},
        {"learning_rate": [1e-2], "rho": [0.9], "seed": [0, 1]},
    ]
    result = sweep(model, VIEWS, Z[:300], grid=grid, mesh=mesh, **options)
    assert max(widths) >= 4
    for row, chosen in enumerate(sweeping.expand(model, grid, ("learning_rate", "seed"))):
        own = {name: chosen.pop(name) for name in ("learning_rate", "seed") if name in chosen}
        alone, together = fit(model.replace(**chosen), VIEWS, Z[:300], **options, **own), result.fitted(row)
        assert (together.model, together.history.best_epoch) == (alone.model, alone.history.best_epoch)
        assert_allclose(together.history.loss, alone.history.loss, rtol=0 if exact else 1e-3)
        assert_allclose(together.transform(X), alone.transform(X), 0, atol=0 if exact else 2e-2)
    assert_array_equal(result.best.transform(X), result.fitted(result.table["score"].idxmax()).transform(X))


def test_settings_that_fail_do_not_stop_the_rest():
    grid = [{"learning_rate": [1e30, 1e-2]}, {"hidden": [(2,)]}]
    with pytest.warns(JaxccaWarning, match="2 of 3 settings failed"):
        result = sweep(SMALL, VIEWS, grid=grid, **OPTIONS)
    assert "non-finite at step" in result.table["error"][0]
    assert "rank" in result.table["error"][2]
    assert_allclose(result.best.transform(X), fit(SMALL, VIEWS, learning_rate=1e-2, **OPTIONS).transform(X), atol=1e-3)


def test_an_interrupted_sweep_resumes(tmp_path, monkeypatch):
    grid, calls, train = {"learning_rate": [1e-3, 1e-2]}, [], loop._train

    def counted(runs, *rest):
        calls.append(len(runs))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return train(runs, *rest)

    whole = sweep(SMALL, VIEWS, grid=grid, **OPTIONS)
    monkeypatch.setattr(loop, "_train", counted)
    monkeypatch.setattr(sweeping, "_SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        sweep(SMALL, VIEWS, grid=grid, checkpoint=tmp_path, **OPTIONS)
    resumed = sweep(SMALL, VIEWS, grid=grid, checkpoint=tmp_path, **OPTIONS)
    assert len(calls) == 4 + 3
    assert resumed.table.equals(whole.table)
    assert_array_equal(resumed.best.transform(X), whole.best.transform(X))


def test_a_linear_model_is_selected_on_held_out_rows():
    x, y, _ = reference.views(560, (50, 50, 3))
    views, held = (x[:60], y[:60]), (x[60:], y[60:])
    result = sweep(CCA(6), views, grid={"ridge": [1e-4, 0.3]}, validation=held)
    assert result.best_settings == {"ridge": 0.3}
    scores = jaxcca.stats.correlation(result.best.transform(held[0]), result.best.transform(held[1], 1))
    assert_allclose(result.table["score"][1], scores.mean(), atol=1e-5)
    by_training = sweep(CCA(6), views, grid={"ridge": [1e-4, 0.3]}, validation=held, score=lambda f: f.correlations[0])
    assert by_training.best_settings == {"ridge": 1e-4}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"depth": [2]}, "not a setting"),
        ({"rho": 0.5}, "list of the values"),
        ({"rho": np.array([2.0])}, "below 1"),
        ([], "empty"),
    ],
)
def test_bad_grids(grid, message):
    with pytest.raises(InputError, match=message):
        sweep(SMALL, VIEWS, grid=grid)
