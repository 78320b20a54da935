"""The measures of captions, and the baselines."""

import math

import pytest

from jaxcca import caption
from tests.caption.captioners import HELD, TRAIN, trained

pytestmark = pytest.mark.tiny


def test_scores():
    references = [["a b c d e f", "x"], "A b, c d e f."]
    scores = caption.evaluate(["a b c d", "a b c d e"], references, training=["a b c d"])
    assert scores == {"BLEU": pytest.approx(100 * math.exp(1 - 12 / 9)), "distinct": 2, "new": 0.5}
    assert caption.agreement([["a b c d", "a b c d"]])["BLEU"] == pytest.approx(100)
    pytest.importorskip("nltk", reason="install the extra 'meteor'")
    meteor = caption.evaluate(["the dogs run"], ["the dog runs"], meteor=True)["METEOR"]
    assert meteor == pytest.approx(100 * (1 - 0.5 / 27))


def test_each_baseline_copies_a_training_caption_and_the_nearest_scene_beats_the_commonest():
    baselines = caption.baselines(trained(), HELD.scenes, *TRAIN)
    for captions in baselines.values():
        assert len(captions) == len(HELD.scenes)
        assert set(captions) <= set(trained().training_captions)
    bleu = {name: caption.evaluate(captions, HELD.captions)["BLEU"] for name, captions in baselines.items()}
    assert bleu["nearest scene"] > bleu["commonest caption"]
