"""The sampler against brute force, on a language that is small enough to enumerate."""

import functools
import itertools
import math
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcca import InputError, JaxccaWarning, decode
from jaxcca.caption.energy import Energy
from jaxcca.decode import Language, fluency, sentence, tables
from jaxcca.decode.ngrams import NGrams
from jaxcca.decode.pairs import PairMap
from jaxcca.decode.phrases import PhraseTable

MAX_LENGTH, ETA, FLUENCY, ORDER = 4, 0.15, 0.1, 3
SPACE = [y for n in range(1, MAX_LENGTH + 1) for y in itertools.product("ab", repeat=n)]
# Every sentence occurs, so that every edit has a reverse. Uneven counts make Q far from symmetric.
CORPUS = [y for y in SPACE for _ in range(1 + 4 * y.count("a") ** 2)]
TABLE = PhraseTable.frequent(CORPUS, longest=2, min_count=1, window=ORDER)
VECTORS = np.random.default_rng(0).normal(size=(len(TABLE.nodes), 4)).astype(np.float32)
U = np.array([0.5, -0.5, 0.5, 0.5], np.float32)
ENERGY = Energy(U, 0.0, ETA, FLUENCY, 0.0, 0.0, 0.0, 0.0, None)
LANGUAGE = Language(tables.build(TABLE, VECTORS, ORDER), TABLE.grams.words, 1, MAX_LENGTH)
ROWS, LENGTHS = LANGUAGE.encode(list(map(" ".join, SPACE))), np.array(list(map(len, SPACE)))
KEY = jax.random.key(0)


def kneser_ney(corpus, order):
    """log P(sentence), straight from the recursion of Chen and Goodman."""
    marked = [("<", *y, ">") for y in corpus]
    raw = Counter(y[i : i + n] for y in marked for n in range(1, order + 1) for i in range(len(y) - n + 1))
    before = Counter(gram[1:] for gram in raw)
    count = {g: c if len(g) == order or g[0] == "<" else before[g] for g, c in raw.items() if g != ("<",)}

    @functools.cache
    def probability(gram):
        if not gram:
            return 1 / sum(len(g) == 1 for g in count)
        level = {g: c for g, c in count.items() if len(g) == len(gram)}
        once, twice = (1 + list(level.values()).count(n) for n in (1, 2))
        discount, rivals = once / (once + 2 * twice), [c for g, c in level.items() if g[:-1] == gram[:-1]]
        if not rivals:
            return probability(gram[1:])
        return (max(count.get(gram, 0) - discount, 0) + discount * len(rivals) * probability(gram[1:])) / sum(rivals)

    return lambda y: sum(math.log(probability(("<", *y, ">")[max(0, e - order) : e])) for e in range(2, len(y) + 3))


def vector(table, vectors, y):
    text = f" {' '.join(y)} "
    return sum((v for phrase, v in zip(table.texts(), vectors, strict=True) if f" {phrase} " in text), 0 * vectors[0])


@functools.cache
def exact_scores():
    log_probability = kneser_ney(CORPUS, ORDER)
    cosines = [U @ (v := vector(TABLE, VECTORS, y)) / np.linalg.norm(v) for y in SPACE]
    return np.array([c + ETA * len(y) + FLUENCY * log_probability(y) for c, y in zip(cosines, SPACE, strict=True)])


def distance_from_target(energy, log_target, language=LANGUAGE, chains=2000, steps=300, **options):
    def run(keys):
        def advance(state, key):
            state = decode.step(key, state, language, energy, 0.5, **options)[0]
            return state, state.tokens

        return jax.lax.scan(advance, decode.init(language, energy, ROWS[1]), keys)[1][steps // 2 :: 3]

    drawn = np.concatenate(jax.jit(jax.vmap(run))(jax.random.split(KEY, (chains, steps))))
    shares = np.array([(drawn == row).all(1).mean() for row in ROWS])
    assert_allclose(shares.sum(), 1)
    return np.abs(shares - np.exp(log_target) / np.exp(log_target).sum()).sum() / 2


def test_the_chain_samples_the_exact_distribution():
    assert distance_from_target(ENERGY, exact_scores() / 0.5) < 0.02
    steered = exact_scores() / 0.5 - 0.7 * LENGTHS + 0.5 * np.array(list(map(kneser_ney(CORPUS, ORDER), SPACE)))
    options = {"eta": 0.3, "word_cost": 1.0, "prior": 0.5, "proposal": decode.published_proposal}
    assert distance_from_target(ENERGY, steered, **options) < 0.02


def test_a_chain_with_a_flax_language_model_samples_the_exact_distribution():
    model = nn.Sequential([nn.Embed(5, 8), nn.RNN(nn.GRUCell(8)), nn.Dense(5)])
    params, language = model.init(KEY, ROWS), Language.of(list(map(" ".join, CORPUS)), max_phrase=2)

    def surprise(tokens):
        chances = nn.log_softmax(model.apply(params, tokens[None, :-1])[0])
        return -(jnp.take_along_axis(chances, tokens[1:, None], 1)[:, 0] * (tokens[1:] > 0)).sum() / 3

    target = -np.asarray(jax.vmap(surprise)(ROWS)) / 0.5
    assert distance_from_target(lambda y: surprise(y.tokens), target, language) < 0.02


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


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_energy_is_rejected_and_reported(bad):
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


@pytest.mark.parametrize("strictness", [0.0, 0.5])
@pytest.mark.parametrize("listed", [False, True])
def test_a_sentence_has_its_phrases_and_its_fluency(listed, strictness):
    rng = np.random.default_rng(0)
    corpus = [tuple(rng.choice(list("abcde"), rng.integers(1, 12))) for _ in range(200)]
    table = PhraseTable.frequent(corpus[:150], 3, 3, window=5)
    if listed:  # a user's table need not hold the endings of its phrases
        table = PhraseTable.listed(corpus[:150], [text.split() for text in table.texts()[::2]], window=5)
    vectors = rng.normal(size=(len(table.nodes), 4)).astype(np.float32)
    language = Language(tables.build(table, vectors, 4, strictness), table.grams.words, 1, 11)
    rows = language.encode(list(map(" ".join, corpus)))
    found = jax.device_get(jax.jit(jax.vmap(sentence.parse, (None, 0)))(language._tables, rows))
    assert_allclose(found.vector, [vector(table, vectors, y) for y in corpus], atol=1e-4)
    assert_allclose(found.log_probability[:150], fluency.log_probabilities(table.grams, 4, strictness), atol=1e-4)
    charge = np.array(list(map(kneser_ney(corpus[:150], 4), corpus))) - found.log_probability
    assert charge.min() > -1e-3
    assert (charge.max() > 1e-3) == bool(strictness)


def test_q_is_the_relative_frequency_between_two_words():
    table = PhraseTable.frequent([tuple(s.split()) for s in ["x a y", "x a y", "x b c y", "a y"]], 2, 1)
    words, texts = table.grams.words, table.texts()
    uses = Counter((words[left], texts[p], words[right]) for left, p, right in zip(*table.in_context(), strict=True))
    assert {key[1]: n for key, n in uses.items() if key[::2] == ("x", "y")} == {"a": 2, "b c": 1}
    assert uses["<begin>", "a y", "<end>"] == 1


def test_the_published_proposal_stays_where_a_context_has_no_phrases():
    table = PhraseTable.listed([("a", "b", "c"), ("d",)], [("d",)])
    language = Language(tables.build(table, VECTORS[:1], 1), table.grams.words, 1, 5)
    start, proposal = language.encode("a b c"), decode.published_proposal
    tokens, _, _, trace = decode.anneal(KEY, language, ENERGY, start, np.ones(50), proposal=proposal)
    assert language.text(tokens) == ["a b c"]
    assert np.isfinite(trace.score).all()
    assert not trace.accepted.any()


def test_a_language_of_ids_is_that_of_its_words():
    ids = Language.of([[{"a": 0, "b": 70}[word] for word in y] for y in CORPUS], max_phrase=2)
    words = Language.of(list(map(" ".join, CORPUS)), max_phrase=2)
    found = [
        decode.anneal(KEY, own, lambda y: -y.log_probability - y.length, own.encode(start), np.ones(60), n_best=3)
        for own, start in ((ids, np.array([70, 0])), (words, "b a"))
    ]
    assert_array_equal(found[0].scores, found[1].scores)
    texts = words.text(found[1].tokens)
    assert ids.text(found[0].tokens) == [[70 * (word == "b") for word in text.split()] for text in texts]
    assert ids.ids[ids.encode([70, 0])].tolist() == [-1, 70, 0, -1, -1, -1, -1]
    with pytest.raises(InputError, match="word 5"):
        ids.encode([0, 5])
    with pytest.raises(InputError, match="one kind"):
        Language.of(["a b", [1, 2]])


def test_a_splice_is_told_from_a_new_sentence():
    things, doings = ["the cat", "the dog", "the owl", "the bear"], ["is sleeping", "is running", "has a hat"]
    corpus = [f"{who} {what}" for who in things for what in doings]
    corpus += [f"{who} gives {whom} a hat" for who in things for whom in things] + ["there is a hat"]
    language = Language.of(3 * [text for text in corpus if text != "the owl gives the dog a hat"])
    splice = jax.jit(jax.vmap(lambda tokens: sentence.parse(language._tables, tokens).splice))
    whole = splice(language.encode(["the owl gives the dog a hat", "the cat is running"]))
    # Training had every three words in a row of the first.
    spliced = splice(language.encode(["the dog a hat", "the cat is a hat", "the owl gives the dog"]))
    assert not whole.any()
    assert spliced.min() > 4


@pytest.mark.parametrize("seed", range(3))
def test_the_pair_map_equals_the_dense_table(seed):
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 99, (200, 60)) * (rng.random((200, 60)) < rng.random((200, 1)) ** 6)
    lookup = PairMap.of(*np.nonzero(dense), dense[dense > 0], dense.shape)
    assert_array_equal(lookup(*np.indices(dense.shape)), dense)


def test_n_grams_do_not_cross_sentences():
    grams = NGrams.of([("a", "b"), ("a",)], 4)
    found = {grams.text(row) for row in grams.spelling(np.arange(len(grams.length)))}
    assert found == {"", "a", "b", "a b"}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_decoder_is_one_scan_and_lowers_for_accelerators(platform):
    run = jax.jit(lambda: decode.anneal(KEY, LANGUAGE, ENERGY, ROWS[0], np.ones(9), n_best=2))
    assert str(jax.make_jaxpr(run)()).count("scan[") == 1
    assert "callback" not in jax.export.export(run, platforms=[platform])().mlir_module()
