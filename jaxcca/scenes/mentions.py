"""Which objects a caption names. Only evaluation uses this list; the decoder never sees it."""

from collections.abc import Iterator, Sequence

from jaxcca.scenes.clipart import CATEGORY, Scene

_LONGEST_NAME = 3  # words


def _all(category: str) -> set[str]:
    return {name for name in CATEGORY if CATEGORY[name] == category}


# Ways of naming something, and the objects of which one must be present. Plurals in -s need no entry.
_OTHER_NAMES = {
    "boy, mike's": {"mike"},
    "girl, jenny's": {"jenny"},
    "tree": _all("tree"),
    "apple": {"apple tree"},
    "ball": _all("ball"),
    "hat, cap, helmet, beanie": _all("hat"),
    "glasses, sunglasses, sun glasses, shades": _all("glasses"),
    "cloud": {"cloud", "rain", "lightning"},
    "rain, raining, storm": {"rain", "lightning"},
    "lightening": {"lightning"},
    "balloon, balloons": {"balloons", "hot air balloon"},
    "air balloon": {"hot air balloon"},
    "plane, jet": {"airplane"},
    "spaceship, space ship": {"rocket"},
    "sand box": {"sandbox"},
    "swingset": {"swing"},
    "bench": {"table"},
    "barbecue, bbq": {"grill"},
    "campfire, bonfire": {"fire"},
    "fire": {"fire", "grill"},
    "kitten, kitty": {"cat"},
    "puppy": {"dog"},
    "bird": {"duck", "owl"},
    "baseball hat, ball cap": {"baseball cap"},
    "chef's hat, chefs hat": {"chef hat"},
    "pirate's hat": {"pirate hat"},
    "witch's hat, witches hat, wizard hat": {"witch hat"},
    "viking helmet": {"viking hat"},
    "hotdog": {"hot dog"},
    "burger": {"hamburger"},
    "soda": {"drink"},
    "bucket": {"pail"},
    "beachball": {"beach ball"},
    "basket ball": {"basketball"},
    "soccer": {"soccer ball"},
    "tennis": {"tennis ball", "racket"},
    "racquet, tennis racket, tennis racquet": {"racket"},
    "baseball bat": {"bat"},
    "mitt, baseball glove, baseball mitt": {"glove"},
    "playing baseball, play baseball": {"baseball", "bat", "glove"},
}
_MEANINGS = {name: {name} for name in CATEGORY}
_MEANINGS |= {phrase: objects for phrases, objects in _OTHER_NAMES.items() for phrase in phrases.split(", ")}


def mentions(words: Sequence[str]) -> Iterator[tuple[slice, set[str]]]:
    """Yield the place of each name in a tokenised caption, and the objects that it may mean.

    The longest name wins, so "hot dog" does not name a dog.
    """
    start = 0
    while start < len(words):
        for length in range(_LONGEST_NAME, 0, -1):
            phrase = " ".join(words[start : start + length])
            if phrase not in _MEANINGS:
                phrase = phrase.removesuffix("s").removesuffix("'")  # it may be a plural or a possessive
            if phrase in _MEANINGS:
                yield slice(start, start + length), _MEANINGS[phrase]
                break
        start += length


def absent(words: Sequence[str], scene: Scene) -> list[str]:
    """Return the names in a tokenised caption that fit no object of the scene."""
    present = scene.names()
    return [" ".join(words[span]) for span, objects in mentions(words) if objects.isdisjoint(present)]
