"""What a captioner learns, from each kind of input."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

from jaxcca import caption, scenes
from jaxcca.caption import Settings, consensus
from jaxcca.caption.scoring import grouped
from jaxcca.scenes import Clipart, Scene
from jaxcca.scenes.symmetry import swap
from tests.caption.captioners import HELD, SMALL, TRAIN, names_jenny_and_dog, trained

pytestmark = pytest.mark.tiny


def test_the_network_knows_which_phrases_a_scene_will_get():
    captioner = trained()
    gains = np.asarray(captioner.energy(HELD.scenes).gains)[:, np.asarray(captioner.language._tables.phrases)]
    present = np.array(
        [[f" {own} " in f" {' | '.join(group)} " for own in captioner.phrases] for group in grouped(HELD.captions)]
    )
    chances = gains * np.take(consensus.PRECISIONS, [own.count(" ") for own in captioner.phrases])
    assert np.square(chances - present).mean() < 0.6 * present.var(0).mean()


@pytest.mark.parametrize("form", ["names", "numbers", "sentences"])
def test_any_inputs_and_sentences_that_were_never_seen(form, tmp_path):
    colours, animals = ["red", "green", "blue", "grey"], ["fox", "hen", "elk", "cod"]
    pairs = [(c, a) for c in range(4) for a in range(4)]
    inputs = {
        "names": [{f"colour {c}", f"animal {a}"} for c, a in pairs],
        "numbers": [np.r_[np.eye(4)[c], np.eye(4)[a]] * 1e3 + 1e6 for c, a in pairs],
        "sentences": [
            f"{['rot', 'grün', 'blau', 'fahl'][c]} {['Fuchs', 'Huhn', 'Elch', 'Dorsch'][a]}" for c, a in pairs
        ],
    }[form]
    captions = [f"a {colours[c]} little {animals[a]}" for c, a in pairs]
    settings = Settings(max_phrase=2, min_count=2, order=2, history=0, start_temperature=0.2)
    caption.save(tmp_path, caption.train(inputs[1:], captions[1:], settings))
    assert caption.load(tmp_path).decode(inputs) == captions


def test_swapped_captions_are_learned_from_and_saved_but_never_retrieved(tmp_path):
    fewer = [[text for text in group if not names_jenny_and_dog(text)] for group in TRAIN.captions]
    caption.save(tmp_path, caption.train(TRAIN.scenes, fewer, replace(SMALL, epochs=0, max_phrase=6)))
    both_ways = caption.load(tmp_path)
    one_way = caption.train(TRAIN.scenes, fewer, replace(SMALL, epochs=0, max_phrase=6, symmetric=False))
    assert any(map(names_jenny_and_dog, both_ways.phrases))
    assert not any(map(names_jenny_and_dog, one_way.phrases))
    assert not any(map(names_jenny_and_dog, both_ways.retrieve(TRAIN.scenes)))


def test_the_children_swap_in_english_only():
    before = ["mike's dog is near her", "mike and jenny love her hat", "the boy gave jenny his ball"]
    after = ["jenny's dog is near him", "mike and jenny love his hat", "the girl gave mike her ball"]
    (copy,), found = swap(
        [Scene((Clipart(2, 7, 100, 50), Clipart(4, 2, 120, 60, 1, True)))], [(0, tuple(own.split())) for own in before]
    )
    assert [" ".join(words) for _, words in found] == after
    assert copy == Scene((Clipart(3, 7, 400, 50, 0, True), Clipart(4, 2, 380, 60, 1, False)))
    assert swap([copy], [(0, ("mike", "wirft", "seinen", "ball"))]) == ([], [])


@pytest.mark.parametrize(
    "lines", ["Mike is\nJenny 's\n\nthe dog\nunicorn", "a ||| mike is ||| 1\nb ||| the dog ||| 1 1"]
)
def test_a_users_phrases(lines, tmp_path):
    (tmp_path / "phrases").write_text(lines)
    phrases = caption.read_phrases(tmp_path / "phrases")
    assert sorted(caption.train(*TRAIN, Settings(epochs=0), phrases=phrases).phrases) == ["mike is", "the dog"]


def test_the_length_of_a_caption_follows_its_input_and_is_saved(tmp_path):
    """Each sentence is its input's words in order, so only the length tells how many of them to write."""
    rng = np.random.default_rng(0)
    sentences = [
        " ".join(f"w{i}" for i in np.sort(rng.choice(40, rng.integers(4, 13), replace=False))) for _ in range(1540)
    ]
    inputs = np.array(
        [np.bincount([int(word[1:]) for word in text.split()], minlength=40) for text in sentences], float
    )
    captioner = caption.train(inputs[:1500], sentences[:1500], caption.Settings(n_components=16, epochs=0))
    assert captioner.settings.length_cost > 0.1

    def error(captioner):
        with warnings.catch_warnings(action="ignore"):
            return np.mean([len(text.split()) for text in captioner.decode(inputs[1500:])] - inputs[1500:].sum(1)) ** 2

    lengths = [len(text.split()) for text in captioner.retrieve(inputs[1500:])]
    assert np.corrcoef(lengths, inputs[1500:].sum(1))[0, 1] > 0.9
    assert error(captioner) < min(1, error(captioner.replace(length_cost=0.0)))
    caption.save(tmp_path, captioner)
    assert caption.load(tmp_path).retrieve(inputs[1500:]) == captioner.retrieve(inputs[1500:])


@pytest.mark.filterwarnings("ignore:.*are empty")
def test_a_sample_of_abstract_scenes(data_folder):
    corpus = scenes.load(data_folder / "abstract_scenes")
    train = corpus.take(corpus.split("train")[:300])
    test = corpus.take(corpus.split("test")[:100])
    captioner = caption.train(*train, replace(SMALL, symmetric=False))
    baselines = caption.baselines(captioner, test.scenes, *train)
    bleu = {name: caption.evaluate(captions, test.captions)["BLEU"] for name, captions in baselines.items()}
    assert caption.evaluate(captioner.retrieve(test.scenes), test.captions)["BLEU"] > max(bleu.values())
