"""Words in every script, and users' text in a terminal."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxcca
from benchmarks.quality import scripts
from jaxcca import CCA, InputError, caption, fit
from tests import reference
from tests.saved.cases import in_two_scripts

pytestmark = pytest.mark.tiny

HINDI, CHINESE = in_two_scripts()
SOURCE, TARGET = reference.corpus(300)


@pytest.mark.thorough
def test_a_script_does_as_well_without_its_spaces(data_folder):
    english, german = jaxcca.data.load_multi30k(data_folder / "multi30k", "val").views
    spaced = scripts.respelled(german, "kana", seed=3)
    recall = functools.partial(scripts.recall, functools.partial(fit, CCA(64)), english, held=200)
    assert recall([sentence.replace(" ", "") for sentence in spaced]) >= recall(spaced) - 0.02


def test_words_are_whole_and_the_lexicon_is_saved(tmp_path):
    jaxcca.save(tmp_path, fitted := fit(CCA(2), (HINDI, CHINESE)))
    terms = fitted.schemas.views[0].vocabulary[0].terms
    assert {term for term in terms if " " not in term} == set(" ".join(HINDI).split())
    assert_array_equal(jaxcca.load(tmp_path).embed(CHINESE, 1), fitted.embed(CHINESE, 1))


@pytest.mark.filterwarnings("ignore:.*reached max_length")
def test_captions_and_bleu_without_spaces():
    bags = [set(sentence.split()) for sentence in HINDI]
    captioner = caption.train(bags, CHINESE, caption.Settings(epochs=0, min_count=2, cooling=0.9))
    assert set("".join(captioner.decode(bags[:8]))) <= set("".join(CHINESE))
    assert set(captioner.retrieve(bags[:8])) <= set(CHINESE)
    assert 50 < jaxcca.metrics.bleu_plus_one(["小狗在公园里跑步"], ["小猫在公园里跑步"]) < 100


def test_all_of_a_query_counts_however_long():
    images = np.random.default_rng(0).normal(size=(300, 4))
    fitted = fit(jaxcca.ImagePivot(4), (SOURCE, TARGET), images, epochs=0)
    first, second = fitted.embed([f"{SOURCE[0]} {SOURCE[1]}", f"{SOURCE[0]} {SOURCE[2]}"])
    assert abs(first - second).max() > 1e-3
    with pytest.raises(InputError, match="at most 1,000"):
        fitted.embed([SOURCE[0] * 300])


def test_the_command_sets_features_and_encodings(command):
    Path("a.txt").write_text("\n".join(SOURCE), encoding="utf-8")
    Path("b.txt").write_text("\n".join(TARGET), encoding="mac_roman")
    assert "--encoding" in command("fit a.txt b.txt --text", 2).err
    command("fit a.txt b.txt --text --encoding b.txt=mac_roman --set words=20 --set character_ngrams=1,2 --out model")
    words, letters = jaxcca.load("model").schemas.views[1].vocabulary
    assert (len(words.terms), letters.lengths, "ü" in letters.terms) == (20, [1, 2], True)


def test_control_characters_stay_text_in_the_terminal(command):
    Path("a.txt").write_text("\n".join(f"{own}\t\x1b[2J" for own in SOURCE), encoding="utf-8")
    Path("b.txt").write_text("\n".join(TARGET), encoding="utf-8")
    x, y, _ = reference.views(40)
    pd.DataFrame(x).add_prefix("\x1b[31m\t").to_csv("x.csv", index=False)
    np.save("y.npy", y)
    lines = ["fit a.txt b.txt --text --components 5 --out model", "retrieve model b.txt a.txt --from-view 1"]
    outputs = [command(line) for line in [*lines, "transform model a.txt", "fit x.csv y.npy"]]
    for output in [*outputs[1:], command("fit x.csv y.npy --columns-a none", 2)]:
        assert "\x1b" not in output.out + output.err
        assert r"\x1b" in output.out + output.err
    assert {line.count("\t") for line in outputs[1].out.splitlines()} == {3}
