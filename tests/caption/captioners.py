"""One small captioner of synthetic scenes, which the tests share."""

import functools

import pytest

from jaxcca import caption, scenes
from jaxcca.caption import Settings

TRAIN = scenes.synthetic(400)
HELD = scenes.synthetic(40, seed=1)
SMALL = Settings(n_components=32, cooling=0.98)
may_run_long = pytest.mark.filterwarnings("ignore:.*reached max_length")  # a hot or a loose chain does


@functools.cache
def trained():
    return caption.train(*TRAIN, SMALL)


def facts(text):
    """Its words, less those that the templates choose at random."""
    return set(text.lower().rstrip(".").split()) - {"a", "the", "near", "next", "to"}


def names_jenny_and_dog(text):
    return {"jenny", "dog"} <= facts(text)
