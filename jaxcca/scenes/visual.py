"""A scene as named binary features, in the families of Papasarantopoulos, Jiang and Cohen (2018, section 4)."""

import itertools
import math
from collections.abc import Iterator

from jaxcca.scenes.clipart import CATEGORY, CHILDREN, EXPRESSIONS, HEIGHT, POSES, SCALES, WIDTH, Clipart, Scene

# Distances are in pixels at the nearest depth.
_CLOSE, _AT_HEAD, _AT_HAND = 130, 55, 40
_SEATS = ("sandbox", "table", "swing", "slide", "tent", "fire", "bee")


def features(scene: Scene, interactions: bool = True) -> list[str]:
    """φ, the visual features. Unknown objects have none.

    Args:
        scene: What to describe.
        interactions: Add a family that the paper lacks: what a child's pose or expression is directed at.

    Returns:
        The names of those that fire, each as "family: description".

    >>> features(Scene((Clipart(4, 2, x=50, y=350),)))[:3]
    ['category: animal', 'depth: animal near', 'depth: dog near']
    """
    objects = [item for item in scene.objects if item.name]
    found = {name for item in objects for name in _alone(item)}
    for a, b in itertools.permutations(objects, 2):
        found.update(_pair(a, b))
        if interactions and a.name in CHILDREN:
            found.update(f"interaction: {name}" for name in _interactions(a, b))
    return sorted(found)


def _labels(item: Clipart) -> tuple[str, str]:
    return str(item.name), CATEGORY[str(item.name)]


def _alone(item: Clipart) -> Iterator[str]:
    name, category = _labels(item)
    yield from (f"object: {name}", f"category: {category}")
    row = ("top", "middle", "bottom")[min(max(int(3 * item.y / HEIGHT), 0), 2)]
    column = ("left", "centre", "right")[min(max(int(3 * item.x / WIDTH), 0), 2)]
    for label in (name, category):
        yield f"position: {label} {row} {column}"
        yield f"depth: {label} {('near', 'midway', 'far')[item.depth]}"
    if name in CHILDREN:
        pose, expression = _attitude(item)
        yield from (f"pose: {name} {pose}", f"expression: {name} {expression}")


def _attitude(child: Clipart) -> tuple[str, str]:
    pose, expression = divmod(child.number, len(EXPRESSIONS))
    return POSES[pose], EXPRESSIONS[expression]


def _pair(a: Clipart, b: Clipart) -> Iterator[str]:
    """What holds of b, as seen from a."""
    (a_name, a_category), (b_name, b_category) = _labels(a), _labels(b)
    if a_name <= b_name:
        yield f"objects together: {a_name} + {b_name}"
    if a_category <= b_category:
        yield f"categories together: {a_category} + {b_category}"

    scale = SCALES[a.depth]
    dx, dy = (b.x - a.x) / scale, (b.y - a.y) / scale
    close, level = math.hypot(dx, dy) < _CLOSE, abs(dx) >= abs(dy)
    if close and a_name <= b_name:
        side = ("right of" if dx > 0 else "left of") if level else ("below" if dy > 0 else "above")
        yield f"relative: {b_name} {side} {a_name}"
    if a_category in ("child", "animal"):  # nothing else has a front
        side = "in front of" if (dx > 0) != a.flip else "behind"
        yield f"facing: {b_name} {'just' if close else 'far'} {side} {a_name}"
    if a_category == "child" and b_category != "child":
        head, *hands = a.body()
        for label in (b_name, b_category):
            if math.dist(head, (b.x, b.y)) < _AT_HEAD * scale:
                yield f"head: {label} at {a_name}'s head"
            if min(math.dist(hand, b.grip()) for hand in hands) < _AT_HAND * scale:
                yield f"hand: {label} at {a_name}'s hand"


def _interactions(child: Clipart, other: Clipart) -> Iterator[str]:
    (pose, expression), (name, category) = _attitude(child), _labels(other)
    if (category in ("ball", "child") or name == "frisbee") and (other.x > child.x) != child.flip:
        yield from (f"{child.name} {pose} towards {label}" for label in (name, category))
    if category in ("animal", "child") or name in ("rain", "lightning"):
        yield f"{child.name} {expression.replace('laughing', 'smiling')} with {name}"
    if name in _SEATS and pose.startswith("sitting") and abs(other.x - child.x) < _CLOSE:
        yield f"{child.name} sitting at {name}"
    if category == "child":
        yield from (" and ".join(sorted(pair)) for pair in zip((pose, expression), _attitude(other), strict=True))
