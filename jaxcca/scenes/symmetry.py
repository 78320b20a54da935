"""What is said of one child could be said of the other, so each captioned scene teaches a second one."""

import re
from collections.abc import Sequence

from jaxcca.scenes.clipart import CHILDREN, JENNY, MIKE, WIDTH, Clipart, Scene

Captions = list[tuple[int, tuple[str, ...]]]  # each one's scene, and its words

_OTHER_TYPE = {MIKE: JENNY, JENNY: MIKE}
_FEMININE = {"mike": "jenny", "boy": "girl", "he": "she", "his": "her", "himself": "herself"}
_MASCULINE = {feminine: masculine for masculine, feminine in _FEMININE.items()}
_OTHER_WORD = _FEMININE | _MASCULINE | {"him": "her"}
# The two names together are matched as one, and left as they are, since people keep to one order.
_GENDERED = re.compile(rf"\b(?:mike and jenny|jenny and mike|{'|'.join(_OTHER_WORD)})\b")
# "her" becomes "his". Where no noun follows, it was no possessive, and must become "him".
_HIS_AS_OBJECT = re.compile(r"\bhis\b(?=$| (?:and|at|from|in|is|on|the|to|with|an?)\b)")
_LEAST_USABLE = 0.25  # the share of the captions that must be plainly English and name a child


def swap(scenes: Sequence[Scene], captions: Captions) -> tuple[list[Scene], Captions]:
    """Return each scene's mirror image with the children in each other's places, and the captions changed to suit.

    Both are empty unless the captions are English and name the children, since other words would have to change.
    """
    n_usable = sum(_is_english_of_a_child(set(words)) for _, words in captions)
    if n_usable < _LEAST_USABLE * len(captions):
        return [], []
    mirrored = [Scene(tuple(map(_mirrored, scene.objects))) for scene in scenes]
    return mirrored, [(number, _swapped(words)) for number, words in captions]


def _is_english_of_a_child(words: set[str]) -> bool:
    return not words.isdisjoint(CHILDREN) and not words.isdisjoint({"the", "is"})


def _mirrored(item: Clipart) -> Clipart:
    return item._replace(type=_OTHER_TYPE.get(item.type, item.type), x=WIDTH - item.x, flip=not item.flip)


def _swapped(words: Sequence[str]) -> tuple[str, ...]:
    """Return a caption with each word for one child changed to that for the other."""
    text = _GENDERED.sub(lambda match: _OTHER_WORD.get(match[0], match[0]), " ".join(words))
    return tuple(_HIS_AS_OBJECT.sub("him", text).split())
