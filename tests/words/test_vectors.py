"""Looking words up, their neighbours, and vectors from an encoder."""

import math
import sys
import types

import pytest
from numpy.testing import assert_array_equal

from jaxcca import InputError
from jaxcca.words import Vectors
from tests.words.test_files import VALUES, WORDS
from tests.words.test_simlex import fan


def test_lookup_and_neighbours():
    assert_array_equal(Vectors(WORDS, VALUES)["STRASSE"], VALUES[1])
    assert fan(0.5, 0.1, 3).nearest("o", 2) == [
        ("b", pytest.approx(math.cos(0.1))),
        ("a", pytest.approx(math.cos(0.5))),
    ]


def test_an_encoder_is_loaded_by_name(monkeypatch):
    def load(name):
        return types.SimpleNamespace(encode=lambda texts, batch_size: [[len(name), len(text)] for text in texts])

    monkeypatch.setitem(sys.modules, "sentence_transformers", types.SimpleNamespace(SentenceTransformer=load))
    assert_array_equal(Vectors.from_encoder("abc", ["hi", "there", "hi"]).values, [[3, 2], [3, 5]])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"\[encoder\]"):
        Vectors.from_encoder("abc", ["hi"])
