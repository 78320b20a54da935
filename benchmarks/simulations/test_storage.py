"""Killed saves, and long runs of the captioner and the decoder. The tests have a quick sample of each."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxcca
from jaxcca import JaxccaWarning, caption, fit, scenes
from jaxcca.caption import Settings
from jaxcca.decode import Language
from tests.caption.captioners import SMALL, TRAIN, may_run_long, names_jenny_and_dog, trained
from tests.decode.two_words import (
    CORPUS,
    KEY,
    ROWS,
    distance_from_target,
)
from tests.storage.test_checkpoint import MODEL, OPTIONS, X, Y, Z
from tests.storage.test_folder import check_two_writers

ROOT = Path(__file__).parents[2]

# Kills itself, with no chance to clean up, at one moment of a save once two epochs are on disk.
VICTIM = """
import json, os, pathlib, shutil, signal, sys
import orbax.checkpoint as ocp
from jaxcca import fit
from tests.storage.test_checkpoint import MODEL, OPTIONS, X, Y, Z

owner, name = {
    "writing": (ocp.PyTreeCheckpointHandler, "finalize"),
    "before the switch": (pathlib.Path, "replace"),
    "after the switch": (shutil, "rmtree"),
}[sys.argv[2]]
original = getattr(owner, name)

def fatal(*arguments, **options):
    manifest = pathlib.Path(sys.argv[1], "checkpoint.json")
    if manifest.exists() and len(json.loads(manifest.read_text())["contents"]["history"]["loss"]) >= 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments, **options)

setattr(owner, name, fatal)
fit(MODEL, (X, Y), Z, checkpoint=sys.argv[1], **OPTIONS)
"""


@pytest.mark.parametrize("moment", ["writing", "before the switch", "after the switch"])
def test_a_killed_run_resumes_to_the_same_result(moment, tmp_path, capsys):
    victim = subprocess.run([sys.executable, "-c", VICTIM, tmp_path, moment], cwd=ROOT, capture_output=True)
    assert victim.returncode == -signal.SIGKILL, victim.stderr.decode()
    resumed = fit(MODEL, (X, Y), Z, checkpoint=tmp_path, progress=True, **OPTIONS)
    assert capsys.readouterr().err.startswith("epoch 2 ")
    whole = fit(MODEL, (X, Y), Z, **OPTIONS)
    assert resumed.history == whole.history
    assert_array_equal(resumed.transform(X), whole.transform(X))
    assert len(list(tmp_path.iterdir())) == 2


def test_two_writers_leave_a_model_that_loads(tmp_path):
    check_two_writers(tmp_path, rounds=2)


def test_captions_beat_those_of_the_nearest_scene():
    many = scenes.synthetic(400, seed=1)  # on 40, the templates' random words move BLEU by 6
    plain = caption.train(*TRAIN, Settings(n_components=32, cooling=0.98, symmetric=False))
    each = [own.decode(many.scenes) for own in (trained(), plain)]
    each.append(caption.baselines(plain, many.scenes, *TRAIN)["nearest scene"])
    swapped, unswapped, nearest = (caption.evaluate(own, many.captions)["BLEU"] for own in each)
    assert unswapped > nearest + 5
    assert swapped > nearest + 2


@may_run_long
def test_only_the_search_can_name_a_pair_that_training_never_showed():
    pair = names_jenny_and_dog
    captioner = caption.train(
        TRAIN.scenes,
        [[text for text in own if not any(map(pair, own))] for own in TRAIN.captions],
        replace(SMALL, symmetric=False),
    )
    wanted = [scene for scene, own in zip(*scenes.synthetic(400, seed=2), strict=True) if any(map(pair, own))]
    loose = captioner.replace(strictness=0.01, fluency=0.005, consensus=0, splice_cost=0, prior=0)
    assert not any(map(pair, loose.retrieve(wanted)))
    assert np.mean(list(map(pair, loose.decode(wanted)))) > 0.2  # a reference names it about half of the time


def test_what_one_child_does_is_learned_of_the_other(tmp_path):
    pair = names_jenny_and_dog
    fewer = [[text for text in own if not pair(text)] for own in TRAIN.captions]
    caption.save(tmp_path, caption.train(TRAIN.scenes, fewer, SMALL))
    both_ways, one_way = caption.load(tmp_path), caption.train(TRAIN.scenes, fewer, replace(SMALL, symmetric=False))
    wanted = [scene for scene, own in zip(*scenes.synthetic(400, seed=2), strict=True) if any(map(pair, own))]
    assert not any(map(pair, both_ways.retrieve(wanted)))
    assert sum(map(pair, both_ways.decode(wanted))) > 3 + 2 * sum(map(pair, one_way.decode(wanted)))


def test_abstract_scenes(data_folder):
    corpus = scenes.load(data_folder / "abstract_scenes")
    train, test = (corpus.take(corpus.split(name)) for name in ("train", "test"))
    with pytest.warns(JaxccaWarning, match="empty"):
        found = (captioner := caption.train(*train)).decode(test.scenes)
    scores = caption.evaluate(found, test.captions, training=train.captions, scenes=test.scenes)
    assert scores["BLEU"] >= 50
    assert scores["distinct"] >= 570
    assert scores["absent"] <= 0.017
    assert scores["new"] >= 0.02
    garbled = ["the dog a hamburger", "the cat is a helicopter", "mike is wearing a rocket in the sky"]
    whole = ["the dog has a hamburger", "the cat sees a helicopter", "mike is watching a rocket in the sky"]
    language = captioner.language
    signs = jax.jit(jax.vmap(lambda y: jaxcca.decode.init(language, lambda y: y.splice, y).energy))
    assert (signs(language.encode(garbled)) > signs(language.encode(whole)) + 1).all()


def test_a_chain_with_a_flax_language_model_samples_the_exact_distribution():
    model = nn.Sequential([nn.Embed(5, 8), nn.RNN(nn.GRUCell(8)), nn.Dense(5)])
    params, language = model.init(KEY, ROWS), Language.of(list(map(" ".join, CORPUS)), max_phrase=2)

    def surprise(tokens):
        chances = nn.log_softmax(model.apply(params, tokens[None, :-1])[0])
        return -(jnp.take_along_axis(chances, tokens[1:, None], 1)[:, 0] * (tokens[1:] > 0)).sum() / 3

    target = -np.asarray(jax.vmap(surprise)(ROWS)) / 0.5
    assert distance_from_target(lambda y: surprise(y.tokens), target, language) < 0.02
