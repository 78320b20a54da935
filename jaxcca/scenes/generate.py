"""Small generated scenes with captions from templates, for demonstrations and tests."""

import numpy as np

from jaxcca._core.errors import require_count
from jaxcca.scenes.clipart import ANIMAL, CHILDREN, CLOTHING, FOOD, MIKE, Clipart, Scene
from jaxcca.scenes.reading import Corpus

_MOODS = ("angry", "happy", "happy", "sad", "surprised")  # the captions' word for each of a child's expressions
_MOST_SCENES = 10**6  # more would take minutes, and are surely a slip
# The range of each random choice in a scene.
_CHOICES = {
    "child": (0, 2),
    "picture": (0, 35),
    "x": (120, 380),
    "flip": (0, 2),
    "animal": (0, 6),
    "is worn": (0, 2),
    "item": (0, 4),
}


def synthetic(count: int, seed: int = 0) -> Corpus:
    """Generate captioned scenes. In each, an animal stands near a child, who wears a hat or holds some food.

    Args:
        count: How many scenes.
        seed: Fixes them.

    Returns:
        The scenes and their captions.
    """
    require_count("count", count, most=_MOST_SCENES)
    rng = np.random.default_rng(seed)
    scenes, captions = zip(*(_captioned_scene(rng) for _ in range(count)), strict=True)
    return Corpus(list(scenes), list(captions))


def _captioned_scene(rng: np.random.Generator) -> tuple[Scene, list[str]]:
    """Return one random scene, and three captions of it."""
    low, high = zip(*_CHOICES.values(), strict=True)
    choice = dict(zip(_CHOICES, rng.integers(low, high).tolist(), strict=True))
    child = Clipart(MIKE + choice["child"], choice["picture"], choice["x"], y=270, flip=bool(choice["flip"]))
    animal = Clipart(ANIMAL, choice["animal"], child.x + int(rng.choice([-110, 110])), y=300)
    head, hand, _ = child.body()
    if choice["is worn"]:
        verb = "wearing"
        item = Clipart(CLOTHING, choice["item"], *head)
    else:
        verb = "holding"
        item = Clipart(FOOD, choice["item"], *hand)
    name = CHILDREN[choice["child"]].title()
    mood = _MOODS[child.number % len(_MOODS)]
    article = rng.choice(["a", "the"])
    preposition = rng.choice(["next to", "near"])
    cause = rng.choice(["", f" to see the {animal.name}"])
    captions = [
        f"{name} is {verb} {article} {item.name}.",
        f"The {animal.name} is {preposition} {name}.",
        f"{name} is {mood}{cause}.",
    ]
    return Scene((child, animal, item)), captions
