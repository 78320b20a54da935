"""Small generated scenes with captions from templates, for demonstrations and tests."""

import numpy as np

from jaxcca._core.errors import require_count
from jaxcca.scenes.clipart import CHILDREN, TYPES, Clipart, Scene
from jaxcca.scenes.reading import Corpus

_ANIMALS, _CLOTHES, _FOOD = 4, 5, 6
_MOODS = ("angry", "happy", "happy", "sad", "surprised")


def synthetic(count: int, seed: int = 0) -> Corpus:
    """In each scene an animal stands near a child, who wears a hat or holds some food.

    Args:
        count: How many scenes.
        seed: Fixes them.

    Returns:
        The scenes and their captions.
    """
    require_count("count", count, most=10**6)
    rng = np.random.default_rng(seed)
    scenes, captions = zip(*(_one(rng) for _ in range(count)), strict=True)
    return Corpus(list(scenes), list(captions))


def _one(rng: np.random.Generator) -> tuple[Scene, list[str]]:
    who, index, x, flip, animal, worn, thing = rng.integers([0, 0, 120, 0, 0, 0, 0], [2, 35, 380, 2, 6, 2, 4]).tolist()
    child = Clipart(2 + who, index, x, 270, 0, bool(flip))
    beast = Clipart(_ANIMALS, animal, x + int(rng.choice([-110, 110])), 300)
    item = Clipart(_CLOTHES if worn else _FOOD, thing, *child.body()[0 if worn else 1])
    name, mood = CHILDREN[who].title(), _MOODS[index % len(_MOODS)]
    verb, noun = "wearing" if worn else "holding", TYPES[item.type][1][thing]
    captions = [
        f"{name} is {verb} {rng.choice(['a', 'the'])} {noun}.",
        f"The {beast.name} is {rng.choice(['next to', 'near'])} {name}.",
        f"{name} is {mood}{rng.choice(['', f' to see the {beast.name}'])}.",
    ]
    return Scene((child, beast, item)), captions
