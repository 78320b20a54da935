"""Steps and annealing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcca import InputError, JaxccaWarning, decode
from jaxcca.decode import Language, tables
from jaxcca.decode.phrases import PhraseTable
from tests.decode.two_words import (
    ENERGY,
    KEY,
    LANGUAGE,
    ROWS,
    SPACE,
    VECTORS,
    U,
    exact_scores,
)

pytestmark = pytest.mark.tiny


def test_annealing_finds_the_exact_best_sentences(strict):
    temperatures, top = np.geomspace(5, 0.01, 3000, dtype=np.float32), np.argsort(-exact_scores())[:3]
    run = jax.vmap(functools.partial(decode.anneal, n_best=3), (0, None, None, 0, None))
    found = jax.device_get(jax.jit(run)(jax.random.split(KEY, 8), LANGUAGE, ENERGY, ROWS[::4], temperatures))
    assert LANGUAGE.text(found.tokens) == [[" ".join(SPACE[i]) for i in top]] * 8
    assert_allclose(found.scores, [exact_scores()[top]] * 8, atol=1e-5)
    assert_array_equal((trace := found.trace).temperature[0], temperatures)
    assert trace.score[:, -200:].mean() > trace.score[:, :200].mean()
    assert not np.diff(trace.score)[~trace.accepted[:, 1:]].any()


def test_annealing_is_a_scan_of_steps():
    step, state, accepted = jax.jit(decode.step), decode.init(LANGUAGE, ENERGY, ROWS[0]), []
    for key in jax.random.split(KEY, 40):
        state, info = step(key, state, LANGUAGE, ENERGY, 2.0)
        accepted.append(info.accepted)
    found = decode.anneal(KEY, LANGUAGE, ENERGY, ROWS[0], np.full(40, 2.0))
    assert any(accepted)
    assert_array_equal(found.trace.accepted, accepted)
    assert_array_equal(found.tokens, state.best)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_energy_is_rejected_and_reported(value):
    bad = jnp.float32(value)

    def energy(y):  # the start is bad too, and must be left
        return jnp.where(y.length == 3, y.log_probability, bad)

    with pytest.warns(JaxccaWarning, match="NaN or infinite"):
        found = decode.anneal(KEY, LANGUAGE, energy, LANGUAGE.encode("a b"), np.ones(200), n_best=4)
    assert [len(text.split()) for text in LANGUAGE.text(found.tokens)] == [3] * 4
    assert 1 < found.non_finite < 200
    assert np.isfinite(found.trace.score[-100:]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"energy": lambda y: y.tokens}, r"gave \(7,\), not one"),
        ({"energy": lambda y: (1.0, 2.0)}, "not one real number"),
        ({"energy": ENERGY.replace(u=U[None])}, "vmap over its rows"),
        ({"tokens": "a b"}, "language.encode"),
        ({"tokens": ROWS[3][::-1]}, "language.encode"),
        ({"temperatures": np.zeros(3)}, "must be positive"),
        ({"temperatures": 1.0}, "one for each proposal"),
        ({"proposal": decode.keeping(LANGUAGE.spell(["b"]))}, "lacks a required word"),
        ({"proposal": "backoff"}, "function of"),
        ({"proposal": lambda key, language, tokens: tokens}, "one log ratio"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(InputError, match=message):
        decode.anneal(KEY, LANGUAGE, **{"energy": ENERGY, "tokens": ROWS[0], "temperatures": np.ones(3)} | changes)


def test_the_published_proposal_stays_where_a_context_has_no_phrases():
    table = PhraseTable.listed([("a", "b", "c"), ("d",)], [("d",)])
    language = Language(tables.build(table, VECTORS[:1], 1), table.grams.words, 1, 5)
    start, proposal = language.encode("a b c"), decode.published_proposal
    tokens, _, _, trace = decode.anneal(KEY, language, ENERGY, start, np.ones(50), proposal=proposal)
    assert language.text(tokens) == ["a b c"]
    assert np.isfinite(trace.score).all()
    assert not trace.accepted.any()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_decoder_is_one_scan_and_lowers_for_accelerators(platform):
    run = jax.jit(lambda: decode.anneal(KEY, LANGUAGE, ENERGY, ROWS[0], np.ones(9), n_best=2))
    assert str(jax.make_jaxpr(run)()).count("scan[") == 1
    assert "callback" not in jax.export.export(run, platforms=[platform])().mlir_module()
