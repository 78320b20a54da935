"""The contrastive loss, and rows that describe the same thing."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import jaxcca
from jaxcca import CCA, Batch, Contrastive, InputError, fit
from jaxcca.selection import hold_out
from jaxcca.train.batches import partners
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(240)
GROUPS = np.arange(240) % 60


@pytest.mark.parametrize("groups", [None, np.array([0, 1, 0, 2, 2, 2, 3]), np.zeros(7, int)])
def test_the_loss_is_the_cross_entropy_of_each_partner(groups):
    f, g = (v[:7, :4] / np.linalg.norm(v[:7, :4], axis=1, keepdims=True) for v in (X, Y))
    terms = [
        logsumexp([a[i] @ b[j] / 0.2 for j in range(7) if groups is None or j == i or groups[j] != groups[i]])
        - a[i] @ b[i] / 0.2
        for a, b in ((f, g), (g, f))
        for i in range(7)
    ]
    assert_allclose(jaxcca.losses.contrastive(X[:7, :4], Y[:7, :4], 0.2, groups), np.mean(terms), atol=1e-5)


def test_partners_stay_in_their_group_and_change_each_epoch():
    first, second = (partners(Batch((X, Y, Z), groups=GROUPS), 0, epoch) for epoch in (1, 2))
    assert_array_equal(GROUPS[first], np.tile(GROUPS[:, None], 3))
    assert_array_equal(np.sort(first, 0), np.tile(np.arange(240)[:, None], 3))
    assert 0.6 < np.mean(first[:, 1] != second[:, 1]) < 0.9  # a quarter stay by chance


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [None, 0.3])
def test_a_group_is_held_out_whole(seed, share):
    groups = np.random.default_rng(seed).integers(40, size=240)
    train, held = hold_out(len(X), share, groups=groups, seed=seed)
    assert not set(groups[train]) & set(groups[held])
    assert 0 <= len(held) - 240 * (share or 0.1) < np.bincount(groups).max()
    assert sorted([*train, *held]) == list(range(240))


def test_pairing_afresh_drops_what_only_a_row_and_its_partner_share():
    rng = np.random.default_rng(0)
    thing, quirk = rng.normal(size=(60, 2))[GROUPS], rng.normal(size=(240, 2))
    views = [np.c_[thing + 0.4 * rng.normal(size=(240, 2)), quirk + 0.01 * rng.normal(size=(240, 2))] for _ in range(3)]
    model, options = Contrastive(2, hidden=()), {"epochs": 30, "batch_size": 60, "learning_rate": 0.05}
    grouped, plain = (fit(model, views, groups=own, **options).transform(views[2], 2) for own in (GROUPS, None))
    assert reference.correlations(grouped, thing).min() > 0.7 > 0.3 > reference.correlations(grouped, quirk).max()
    assert reference.correlations(plain, quirk).min() > 0.7


def test_validation_counts_no_row_of_the_same_group_as_a_rival():
    same = np.eye(60)[GROUPS]  # identical within each group, so all but the first would lose the tie
    model = Contrastive(8, encoders=(jaxcca.encoders.MLP((), 8, "relu"),) * 2)
    start = fit(model, (same, same), epochs=0)
    start = start.replace(params=start.params | {"view1": start.params["view0"]})
    assert fit(model, (same, same), groups=GROUPS, start=start, validation=0.2, monitor="retrieval", epochs=0).history[
        1
    ] == (1.0,)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Contrastive(2), {"groups": GROUPS[1:]}, "view 0 has 240, groups has 239"),
        (Contrastive(2), {"groups": ["a"] * 240}, "one group only"),
        (Contrastive(2), {"groups": [*GROUPS[1:], None]}, "no label in row 239"),
        (Contrastive(2), {"groups": np.c_[GROUPS, GROUPS]}, "one label for each row"),
        (Contrastive(2), {"groups": GROUPS % 3}, "only one on one side"),
        (Contrastive(2), {"batch_size": 1}, "no negatives"),
        (CCA(2), {"groups": GROUPS, "dependence": "series"}, "cannot go with groups"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(InputError, match=message):
        fit(model, (X, Y), **options)


def test_groups_from_a_file(command, monkeypatch):
    monkeypatch.setattr("jaxcca.inference.assessing._CHEAP_TRAINING", 0)  # spare the summary its five refits
    np.save("x.npy", X), np.save("y.npy", Y)
    line = "fit x.npy y.npy --model contrastive --components 2 --epochs 1 --groups ids --out model"
    Path("ids").write_bytes("\ufeff".encode() + "".join(f"image {i} \r\n" for i in GROUPS).encode() + b"\r\n")
    command(line)
    assert_allclose(
        jaxcca.load("model").embed(X), fit(Contrastive(2), (X, Y), groups=GROUPS, epochs=1).embed(X), atol=1e-5
    )
    Path("ids").write_text("\n".join(["image", *map(str, GROUPS)]))
    assert "241 lines, and the views have 240 rows; remove any heading" in command(line, 2).err
