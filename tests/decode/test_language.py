"""A language: its n-grams, phrases and lookup tables, and what they say of a sentence."""

from collections import Counter

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcca import InputError, decode
from jaxcca.decode import Language, fluency, sentence, tables
from jaxcca.decode.ngrams import NGrams
from jaxcca.decode.phrases import PhraseTable
from tests.decode.two_words import (
    CORPUS,
    KEY,
    kneser_ney,
    vector,
)

pytestmark = pytest.mark.tiny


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


def test_a_sentence_that_breaks_off_or_starts_late_has_a_shortfall():
    nouns = ["dog", "cat", "man", "boy", "girl", "bird"]
    sentences = [f"the {a} sits in a {b}" for a in nouns for b in ("car", "tree", "boat", "field")] * 8
    language = Language.of(sentences, min_length=1, max_length=8)

    start = jax.jit(lambda tokens: decode.init(language, lambda y: y.shortfall, tokens))

    def shortfall(text):
        return float(start(language.encode(text)).energy)

    assert shortfall("the dog sits in a car") == 0
    assert min(map(shortfall, ["the dog sits in a", "sits in a car"])) > 1


def test_n_grams_do_not_cross_sentences():
    grams = NGrams.of([("a", "b"), ("a",)], 4)
    found = {grams.text(row) for row in grams.spelling(np.arange(len(grams.length)))}
    assert found == {"", "a", "b", "a b"}
