"""What Template and SMT share: which objects a caption is about. And, for all, weights tuned on validation BLEU."""

import functools
import itertools
from collections import Counter

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import jaxcca
from jaxcca.caption.scoring import grouped
from jaxcca.scenes import Scene, features
from jaxcca.scenes.mentions import mentions

VARIETY = (0, 0.01, 0.02, 0.04, 0.07, 0.12)  # the BLEU that one more distinct validation caption is worth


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


def tuned(candidates, train, validation, scenes, weights):
    """Yields the captions for each of `VARIETY`. `candidates` gives each scene's (sentence, features) pairs.

    Coordinate ascent moves the `weights`. For variety there is one more feature: how rare a sentence is in training.
    """
    counts = Counter(itertools.chain(*grouped(train.captions)))

    def lists(scenes):
        each = (zip(*own or [("", np.zeros(len(weights)))], strict=True) for own in candidates(scenes))
        return [(texts, np.column_stack([values, [-np.log1p(counts[y]) for y in texts]])) for texts, values in each]

    def best(found, weights):
        return [texts[np.argmax(values @ weights)] for texts, values in found]

    @functools.cache
    def measures(weights):
        return jaxcca.caption.evaluate(best(held, weights), validation.captions)

    held, wanted, point = lists(validation.scenes), lists(scenes), np.append(weights, 0.0)
    for worth in VARIETY:
        for size, direction in itertools.product((1, 0.3), np.eye(len(point))[1 : None if worth else -1]):
            tried = [tuple(point + size * step * direction) for step in (0, -1, -0.5, 0.5, 1, 2)]
            point = np.array(tried[np.argmax([own["BLEU"] + worth * own["distinct"] for own in map(measures, tried)])])
        yield best(wanted, point)
