"""What Template and SMT share: which objects a caption is about. And, for all, weights tuned on validation BLEU."""

import functools
import itertools

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import jaxcca
from jaxcca.caption.scoring import grouped
from jaxcca.scenes import Scene, features
from jaxcca.scenes.mentions import mentions


def grounded(corpus):
    """Each caption whose names all fit its scene: the scene, the words, the names' spans and their objects."""
    for scene, group in zip(corpus.scenes, grouped(corpus.captions), strict=True):
        for words in map(str.split, group):
            named = [(span, [own for own in scene.objects if own.name in meant]) for span, meant in mentions(words)]
            if named and all(found for _, found in named):
                yield scene, words, [span for span, _ in named], tuple(found[0] for _, found in named)


@functools.cache
def describe(objects):
    """Features of some objects, in the order of a sentence."""
    roles = [f"{i} of {len(objects)}: {own.name}" for i, own in enumerate(objects)]
    own = [name for name in features(Scene(objects)) if not name.startswith(("position", "depth"))]
    return [
        *roles,
        " ".join(roles),
        *(f"{len(objects)} {name}" for name in own),
        *(f"{roles[0]} {name}" for name in own),
    ]


def classifier(strength):
    return make_pipeline(CountVectorizer(analyzer=list, min_df=3), LogisticRegression(C=strength, max_iter=80))


def selector(corpus, sizes, count):
    """From a scene to the `count` likeliest tuples of objects, of these sizes, each with its log probability."""

    def tuples(scene):
        return [own for size in sizes for own in itertools.permutations(scene.objects, size)]

    told = {(id(scene), objects) for scene, _, _, objects in grounded(corpus)}
    examples = [(describe(own), (id(scene), own) in told) for scene in corpus.scenes for own in tuples(scene)]
    model = classifier(0.1).fit(*zip(*examples, strict=True))

    def select(scene):
        if not (options := tuples(scene)):
            return []
        scores = model.predict_log_proba(list(map(describe, options)))[:, 1]
        return [(options[i], scores[i]) for i in np.argsort(-scores)[:count]]

    return select


def tuned(candidates, validation, scenes, weights):
    """`candidates` gives each scene's (sentence, features) pairs. Coordinate ascent on BLEU moves the `weights`."""

    def lists(scenes):
        return [tuple(zip(*own or [("", 0 * weights)], strict=True)) for own in candidates(scenes)]

    def best(found, weights):
        return [texts[np.argmax(np.dot(values, weights))] for texts, values in found]

    @functools.cache
    def bleu(weights):
        return jaxcca.caption.evaluate(best(held, weights), validation.captions)["BLEU"]

    weights = np.array(weights, float)
    held = [(texts, np.array(values)) for texts, values in lists(validation.scenes)]
    for size, direction in itertools.product((1, 0.3), np.eye(len(weights))[1:]):
        weights = max(
            (weights + size * step * direction for step in (0, -1, -0.5, 0.5, 1, 2)), key=lambda w: bleu(tuple(w))
        )
    return best(lists(scenes), weights)
