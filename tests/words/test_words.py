import gzip
import io
import math
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import InputError, words
from jaxcca.words import SimLex, Vectors

WORDS = ["the", "Straße", "1990", "non\u00a0stop", "#"]
VALUES = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
GLOVE = "".join(f"{word} {' '.join(map(str, row))} \n" for word, row in zip(WORDS, VALUES, strict=True))


def binary(end):
    return b"5 3\n" + b"".join(w.encode() + b" " + row.tobytes() + end for w, row in zip(WORDS, VALUES, strict=True))


def npz():
    np.savez(file := io.BytesIO(), words=WORDS, vectors=VALUES)
    return file.getvalue()


FILES = {
    "glove": GLOVE.encode(),
    "word2vec": f"5 3\n{GLOVE}".encode(),
    "windows": f"5 3\n{GLOVE}\n".replace("\n", "\r\n").replace(" ", "\t").encode("utf-8-sig"),
    "binary": binary(b"\n"),
    "gzip": gzip.compress(binary(b"")),
    "npz": npz(),
}


@pytest.mark.parametrize("form", FILES)
def test_every_format(form, tmp_path):
    (tmp_path / "file").write_bytes(FILES[form])
    vectors = words.read_vectors(tmp_path / "file")
    assert vectors.words == WORDS
    assert_array_equal(vectors.values, VALUES)
    assert words.read_vectors(tmp_path / "file", limit=2).words == WORDS[:2]


def test_gloves_binary_format(tmp_path):
    np.stack([np.c_[share * VALUES, np.ones(5)] for share in (0.25, 0.75)]).tofile(tmp_path / "file")
    (tmp_path / "vocab").write_text("".join(f"{word} 7\n" for word in WORDS), encoding="utf-8")
    assert_allclose(words.read_vectors(tmp_path / "file", vocabulary=tmp_path / "vocab")[WORDS], VALUES, rtol=1e-6)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (binary(b"\n")[:-5], "after 4 of its 5"),
        (f"6 3\n{GLOVE}".encode(), "says 6"),
        (f"{GLOVE}short 1.0 2.0".encode(), "line 6"),
        (f"{GLOVE}long 1.0 2.0 3.0 4.0".encode(), "line 6"),
        (f"{GLOVE}bad 1 nan 3".encode(), "'bad' is not finite"),
    ],
)
def test_damaged_vectors(contents, message, tmp_path):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        words.read_vectors(tmp_path / "file")


def fan(*angles):
    return Vectors("oabcdefgh"[: len(angles) + 1], [[math.cos(angle), math.sin(angle)] for angle in (0, *angles)])


def test_lookup_and_neighbours():
    assert_array_equal(Vectors(WORDS, VALUES)["STRASSE"], VALUES[1])
    assert fan(0.5, 0.1, 3).nearest("o", 2) == [
        ("b", pytest.approx(math.cos(0.1))),
        ("a", pytest.approx(math.cos(0.5))),
    ]


def test_similarity_and_coverage():
    simlex = SimLex([("o", word) for word in "abcdz"], np.array([4.0, 3, 1, 2, 9]))
    assert words.similarity(fan(0.1, 0.2, 0.3, 0.4), simlex) == {"all": pytest.approx(0.8), "coverage": 0.8}


def test_two_fold_tuning_never_scores_the_half_that_it_chose_on():
    rng = np.random.default_rng(0)
    names = [f"w{i}" for i in range(400)]
    simlex = SimLex(list(zip(names[::2], names[1::2], strict=True)), rng.random(200))
    noise = [Vectors(names, rng.normal(size=(400, 5))) for _ in range(200)]
    assert max(words.similarity(vectors, simlex)["all"] for vectors in noise) > 0.15
    assert abs(words.two_fold(noise, simlex)["all"]) < 0.12
    truth = Vectors(names, np.c_[np.ones(400), np.c_[np.zeros(200), 1 - simlex.ratings].ravel()])
    assert words.two_fold([*noise, truth], simlex)["all"] == pytest.approx(1)


def test_simlex_files(data_folder):
    original = words.read_simlex(data_folder / "simlex" / "SimLex-999.txt")
    assert (original.pairs[1], original.ratings[1]) == (("smart", "intelligent"), 9.2)
    for language in ("english", "german", "italian", "russian"):
        assert words.read_simlex(data_folder / "simlex" / f"simlex-{language}.txt").parts == original.parts
    scores = words.similarity(words.read_vectors(data_folder / "words" / "en_glove6B_50d.npz"), original)
    assert scores["all"] == pytest.approx(0.265, abs=0.005)  # as commonly reported for these vectors


def test_an_encoder_is_loaded_by_name(monkeypatch):
    def load(name):
        return types.SimpleNamespace(encode=lambda texts, batch_size: [[len(name), len(text)] for text in texts])

    monkeypatch.setitem(sys.modules, "sentence_transformers", types.SimpleNamespace(SentenceTransformer=load))
    assert_array_equal(Vectors.from_encoder("abc", ["hi", "there", "hi"]).values, [[3, 2], [3, 5]])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"\[encoder\]"):
        Vectors.from_encoder("abc", ["hi"])


def test_the_authors_hdf5_layout(tmp_path):
    h5py = pytest.importorskip("h5py", reason="install the extra 'hdf5'")
    with h5py.File(tmp_path / "file", "w") as file:
        for row in reversed(range(5)):
            for scale, name in enumerate(("eng_feats", "ger_feats", "vis_feats"), 1):
                file[f"val/{row:06d}/{name}"] = scale * VALUES[row : row + 1]
        file["test/000000/eng_feats"] = VALUES[0]
    assert_array_equal(jaxcca.data.read_hdf5(tmp_path / "file", "val"), [VALUES, 2 * VALUES, 3 * VALUES])
    with pytest.raises(InputError, match="test/000000 has no ger_feats"):
        jaxcca.data.read_hdf5(tmp_path / "file", "test")


def test_the_interval_of_a_gain_covers_the_truth_and_allows_for_the_choice():
    def study(seed, noises):
        rng = np.random.default_rng(seed)
        truth, names = rng.uniform(0, 3, 120), [str(i) for i in range(121)]
        angles = (np.r_[0, (truth + noise * rng.normal(size=120)).clip(0, 3.1)] for noise in noises)
        baseline, *candidates = (Vectors(names, np.c_[np.cos(own), np.sin(own)]) for own in angles)
        return words.gain(candidates, baseline, SimLex([("0", w) for w in names[1:]], -truth), draws=60)["all"]

    gains, lows, highs = np.transpose([study(seed, [1.0] * 9) for seed in range(30)])  # no candidate is better
    assert abs(gains.mean()) < 0.02
    assert np.mean((lows < 0) & (highs > 0)) >= 0.9
    found, low, high = study(0, [1.0, 1.0, 0.0, 2.0])
    assert 0.2 < low < found < high < 0.6


def test_a_word_cut_inside_a_character_loads(tmp_path):
    lines = [f"w{i} 1 {i}\n".encode() for i in range(200)] + ["Größe 1 2\n".encode(), b"Gr\xc3 3 4\n"]
    (tmp_path / "cut.txt").write_bytes(b"".join(lines))
    assert_array_equal(words.read_vectors(tmp_path / "cut.txt").values[-2:], [[1, 2], [3, 4]])
