"""Sentences as rows of tf-idf, and models that are fitted on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

import jaxcca
from jaxcca import CCA, DCCANOI, DPCCA, InputError, JaxccaWarning, TextFeatures, fit
from jaxcca.data.text.ngrams import Sentences
from jaxcca.data.text.vocabulary import learn_ngrams, tf_idf_rows
from jaxcca.data.text.words import normalize
from tests.reference import corpus

pytestmark = pytest.mark.tiny

SOURCE, TARGET = corpus(600)
QUERIES, ANSWERS = corpus(100, seed=1)


def recall(fitted, queries, answers):
    vectors = fitted.embed(queries, 0), fitted.embed(answers, 1)
    return [jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*pair)) for pair in (vectors, vectors[::-1])]


def test_features_are_scikit_learns_tf_idf():
    blocks, learned = learn_ngrams(SOURCE, TextFeatures(word_weight=0.5), "view 0")
    words = TfidfVectorizer(min_df=2, sublinear_tf=True, ngram_range=(1, 2)).fit(SOURCE)
    letters = TfidfVectorizer(min_df=2, sublinear_tf=True, ngram_range=(3, 3), analyzer="char_wb").fit(SOURCE)
    for sentences, found in ((SOURCE, learned), (QUERIES, tf_idf_rows(QUERIES, blocks, "view 0"))):
        expected = np.c_[0.5 * words.transform(sentences).toarray(), letters.transform(sentences).toarray()]
        assert_allclose(found.toarray(), expected, atol=1e-6)


@pytest.mark.parametrize(("analyzer", "lengths"), [("word", (1, 3)), ("word", (2, 2)), ("char_wb", (2, 5))])
def test_any_text_has_scikit_learns_n_grams(analyzer, lengths):
    rng = np.random.default_rng(0)
    sentences = ["".join(rng.choice(list("aAbß,.' \t\u2028éж"), size)) for size in rng.integers(25, size=200)]
    pattern = r"\w+|[^\w\s]" if analyzer == "word" else None
    peer = CountVectorizer(analyzer=analyzer, ngram_range=lengths, preprocessor=normalize, token_pattern=pattern)
    expected = peer.fit_transform(sentences)
    found = Sentences(sentences, {}).count(analyzer, lengths, peer.vocabulary_.__getitem__, expected.shape[1])
    assert_array_equal(found.toarray(), expected.toarray())


@pytest.mark.parametrize(
    "model", [CCA(40), DCCANOI(40, hidden=(64,), tables=False), DPCCA(40, hidden=(64,))], ids=lambda m: type(m).__name__
)
def test_translations_are_found_and_the_features_are_saved(model, tmp_path):
    topic = [sentence.split()[0] for sentence in SOURCE] if model.needs_given else None
    fitted = fit(model, (SOURCE, TARGET), topic, **({} if type(model) is CCA else {"patience": 2}))
    assert min(recall(fitted, QUERIES, ANSWERS)) >= 0.98
    jaxcca.save(tmp_path, fitted)
    assert_array_equal(jaxcca.load(tmp_path).embed(ANSWERS, 1), fitted.embed(ANSWERS, 1))


def test_text_pairs_with_numbers_and_trains_from_a_random_start():
    lengths = np.array([[sentence.count(letter) for letter in "mno"] for sentence in TARGET])
    for linear_start in (False, None):
        fitted = fit(DCCANOI(2, linear_start=linear_start), (SOURCE, lengths), epochs=20)
        assert fitted.correlations[0] > 0.9


@pytest.fixture(scope="module", params=["linear", "tables"])
def fitted(request):
    if request.param == "tables":
        return fit(jaxcca.Contrastive(10), (SOURCE, TARGET), epochs=2)
    return fit(CCA(10), (SOURCE, TARGET))


@pytest.mark.parametrize("sentence", ["", "  ", "zzzz yyyy.", "你好"])
def test_an_empty_or_unknown_sentence_warns_and_is_finite(fitted, sentence):
    with pytest.warns(JaxccaWarning, match="1 sentence.*row 1"):
        assert np.isfinite(fitted.embed([QUERIES[0], sentence])).all()


def test_case_unicode_form_and_odd_spaces_do_not_matter(fitted):
    messy = [s.upper().replace("Ü", "U\u0308").replace(" ", "\u2028", 1).replace(" ", "\x85", 1) for s in ANSWERS]
    assert_array_equal(fitted.transform(messy, 1), fitted.transform(ANSWERS, 1))
    assert_allclose(fitted.transform(ANSWERS[0], 1), fitted.transform(ANSWERS, 1)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("sentences", "message"),
    [([""] * 600, "every sentence"), ([*SOURCE[1:], None], "None, in row 599"), (SOURCE[1:], "has 599")],
)
def test_unusable_text(sentences, message):
    with pytest.raises(InputError, match=message):
        fit(CCA(2), (sentences, TARGET))


@pytest.mark.parametrize("model", [DCCANOI(40, tables=False), jaxcca.DCCA(40)], ids=lambda m: type(m).__name__)
def test_networks_on_reduced_text_start_at_the_linear_solution(model):
    start, linear = fit(model, (SOURCE, TARGET), epochs=0), fit(CCA(40), (SOURCE, TARGET))
    assert start.model.linear_start
    assert min(recall(start, QUERIES, ANSWERS)) > min(recall(linear, QUERIES, ANSWERS)) - 0.05
