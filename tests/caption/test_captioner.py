"""Decoding with a trained captioner."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.peers.python_decoder import PythonDecoder
from jaxcca import InputError, JaxccaWarning, caption
from jaxcca.caption import Settings
from jaxcca.scenes import Clipart, Scene
from tests.caption.captioners import HELD, SMALL, TRAIN, facts, may_run_long, trained

pytestmark = pytest.mark.tiny


def test_captions_describe_their_scenes():
    found = trained().decode(HELD.scenes)
    scores = caption.evaluate(found, HELD.captions, scenes=HELD.scenes)
    assert scores["absent"] == 0
    for text, (has, near, feels) in zip(found, HELD.captions, strict=True):
        mood = facts(feels.split(" to see")[0])
        assert facts(text) in [facts(has), facts(near), mood, mood | facts(near) | {"see"}], text
    assert scores["distinct"] > len(found) / 2


def test_the_public_decoder_and_the_starts_have_the_captioners_energy():
    captioner, few = trained(), HELD.scenes[:5]
    found, language, energies = captioner.search(few), captioner.language, captioner.energy(few)
    score = jax.jit(jax.vmap(lambda own, tokens: -jaxcca.decode.init(language, own, tokens).energy))
    assert_allclose(
        score(energies, language.encode([own for (own,) in found.captions])), np.ravel(found.scores), atol=1e-5
    )
    pool = sorted(set(captioner.training_captions))
    pool = [text for text in pool if captioner.min_length <= len(text.split()) <= captioner.max_length]
    each = jax.vmap(lambda tokens: score(energies, jax.numpy.tile(tokens, (5, 1))))(language.encode(pool))
    assert captioner.retrieve(few) == [pool[i] for i in np.argmax(each, 0)]


def test_n_best_and_the_trace():
    found = trained().search(HELD.scenes[:3], n_best=4, trace=True)
    assert [captions[0] for captions in found.captions] == trained().decode(HELD.scenes[:3])
    assert all(len(set(captions)) == 4 for captions in found.captions)
    assert (np.diff(found.scores) <= 0).all()
    assert found.trace.accepted.shape == (3, SMALL.chains, SMALL.steps)


def test_the_python_peer_scores_alike():
    peer, language = PythonDecoder(captioner := trained()), captioner.language
    energies, rng = captioner.energy(HELD.scenes), np.random.default_rng(0)
    walks = [
        peer.anneal(u, gains, rng.integers(3, len(language.words), 6).tolist(), [0.5] * 5 * i, i)
        for i, (u, gains) in enumerate(zip(np.asarray(energies.u), energies.gains.tolist(), strict=True))
    ]
    tokens = language.encode([language.text(words) for words, _ in walks])
    ours = jax.jit(jax.vmap(lambda own, y: -jaxcca.decode.init(language, own, y).energy))(energies, tokens)
    assert_allclose([score for _, score in walks], ours, atol=1e-4)


def test_required_words_are_in_every_caption_and_change_no_other():
    wanted = [["dog", "Jenny"], [], ["next to", "cat"], ["dog", "dog"]] * 10
    found = trained().search(HELD.scenes, require=wanted, n_best=3).captions
    for captions, phrases in zip(found, wanted, strict=True):
        assert all(f" {phrase.lower()} " in f" {text} " for text in captions for phrase in phrases)
    best = [captions[0] for captions in found]
    assert best[1::4] == trained().decode(HELD.scenes[1::4])
    assert found[2::4] == trained().search(HELD.scenes[2::4], require=["cat", "next to"], n_best=3).captions


@may_run_long
def test_required_words_may_fill_the_caption():
    words = trained().language.words[3:][: trained().max_length]
    assert sorted(trained().decode(HELD.scenes[:1], require=words)[0].split()) == sorted(words)


def test_the_published_settings_warn_at_the_length_limit():
    published = caption.train(*TRAIN, Settings.published(n_components=32, max_phrase=3, eta=0.5, word_cost=0))
    assert published.settings.steps == math.ceil(math.log(3e-7) / math.log(0.995))
    assert not any(name.startswith("interaction") for name in published.feature_names)
    with pytest.warns(JaxccaWarning, match="reached max_length=8"):
        found = published.search(HELD.scenes)
    assert list(found.at_limit) == [len(captions[0].split()) == 8 for captions in found.captions]


def test_empty_scenes_and_unknown_objects():
    with pytest.warns(JaxccaWarning, match="empty"):
        (text,) = trained().decode([Scene(())])
    assert text in trained().training_captions
    scene = HELD.scenes[0]
    with pytest.warns(JaxccaWarning, match="type 9, object 1"):
        assert trained().decode([Scene((*scene.objects, Clipart(9, 1, 0, 0)))]) == trained().decode([scene])


def test_save_then_load_changes_nothing(tmp_path):
    caption.save(tmp_path, trained())
    assert caption.load(tmp_path).search(HELD.scenes).scores == trained().search(HELD.scenes).scores


def test_tuning_selects_on_the_held_out_scenes():
    tuned, table = caption.tune(trained().replace(), *HELD, fluency=[5.0, 0.02])
    assert table["BLEU"][1] > table["BLEU"][0]
    assert tuned.settings.fluency == 0.02
    with pytest.raises(InputError, match="distinct"):
        caption.tune(tuned, *HELD, fluency=[5.0], min_distinct=0.9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: caption.train(TRAIN.scenes, TRAIN.captions[1:]), "400 inputs and 399"),
        (lambda: caption.train(TRAIN.scenes, [None] * 400), "not all text"),
        (lambda: caption.train(*TRAIN, phrases=["unicorn"]), "no phrase"),
        (lambda: caption.train(TRAIN.scenes, ["the same"] * 400), "different captions"),
        (lambda: trained().decode(["a sentence"]), "trained on Scene"),
        (lambda: trained().decode(HELD.scenes[0]), "pass a list"),
        (lambda: trained().decode(HELD.scenes, require=["dog", "unicorn"]), "the word 'unicorn'"),
        (lambda: trained().decode(HELD.scenes, require=[["dog"], ["cat"]]), "each of the 40 inputs"),
        (lambda: trained().decode(HELD.scenes, require=trained().language.words[3:]), "max_length is"),
        (lambda: trained().replace(ridge=1), "cannot change"),
        (lambda: trained().replace(n_components=33), "train again"),
        (lambda: trained().replace(max_length=2).decode(HELD.scenes), "widen"),
        (lambda: caption.tune(trained(), *HELD, eta=0.1), "a list of values"),
        (lambda: caption.save("unused", TRAIN), "cannot save"),
        (lambda: Settings(cooling=1.0), "below 1"),
        (lambda: caption.evaluate(["a"], ["a", "b"]), "1 captions, 2 sets"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()
