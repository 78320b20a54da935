"""A scene as named binary features, in the families of Papasarantopoulos, Jiang and Cohen (2018, section 4)."""

import itertools
import math
from collections.abc import Iterator

from jaxcca.scenes.clipart import CATEGORY, CHILDREN, EXPRESSIONS, HEIGHT, POSES, SCALES, WIDTH, Clipart, Scene

# Distances are in pixels at the nearest depth.
_CLOSE = 130
_AT_HEAD = 55
_AT_HAND = 40

_DEPTHS = ("near", "midway", "far")
_SEATS = ("sandbox", "table", "swing", "slide", "tent", "fire", "bee")


def features(scene: Scene, interactions: bool = True) -> list[str]:
    """Return φ, the scene's visual features. Unknown objects have none.

    Args:
        scene: What to describe.
        interactions: Add a family that the paper lacks: what a child's pose or expression is directed at.

    Returns:
        The names of those that fire, each as "family: description".

    >>> features(Scene((Clipart(4, 2, x=50, y=350),)))[:3]
    ['category: animal', 'depth: animal near', 'depth: dog near']
    """
    objects = [item for item in scene.objects if item.name]
    names = {name for item in objects for name in _of_object(item)}
    for a, b in itertools.permutations(objects, 2):
        names.update(_of_pair(a, b))
        if interactions and a.name in CHILDREN:
            names.update(f"interaction: {description}" for description in _interactions(a, b))
    return sorted(names)


def _name_and_category(item: Clipart) -> tuple[str, str]:
    name = str(item.name)
    return name, CATEGORY[name]


def _pose_and_expression(child: Clipart) -> tuple[str, str]:
    pose, expression = divmod(child.number, len(EXPRESSIONS))
    return POSES[pose], EXPRESSIONS[expression]


def _third(coordinate: float, length: int) -> int:
    """Return 0, 1 or 2 for the third of the canvas that a coordinate is in, or is nearest to."""
    return min(max(int(3 * coordinate / length), 0), 2)


def _of_object(item: Clipart) -> Iterator[str]:
    """Yield the features of one object alone."""
    name, category = _name_and_category(item)
    yield f"object: {name}"
    yield f"category: {category}"
    row = ("top", "middle", "bottom")[_third(item.y, HEIGHT)]
    column = ("left", "centre", "right")[_third(item.x, WIDTH)]
    for label in (name, category):
        yield f"position: {label} {row} {column}"
        yield f"depth: {label} {_DEPTHS[item.depth]}"
    if name in CHILDREN:
        pose, expression = _pose_and_expression(item)
        yield f"pose: {name} {pose}"
        yield f"expression: {name} {expression}"


def _of_pair(a: Clipart, b: Clipart) -> Iterator[str]:
    """Yield the features of b as seen from a. What holds both ways is yielded in alphabetical order only."""
    a_name, a_category = _name_and_category(a)
    b_name, b_category = _name_and_category(b)
    if a_name <= b_name:
        yield f"objects together: {a_name} + {b_name}"
    if a_category <= b_category:
        yield f"categories together: {a_category} + {b_category}"

    scale = SCALES[a.depth]
    dx = (b.x - a.x) / scale
    dy = (b.y - a.y) / scale
    is_close = math.hypot(dx, dy) < _CLOSE
    if is_close and a_name <= b_name:
        yield f"relative: {b_name} {_direction(dx, dy)} {a_name}"
    if a_category in ("child", "animal"):  # nothing else has a front
        distance = "just" if is_close else "far"
        side = "in front of" if _faces(a, b) else "behind"
        yield f"facing: {b_name} {distance} {side} {a_name}"
    if a_category == "child" and b_category != "child":
        head, *hands = a.body()
        for label in (b_name, b_category):
            if math.dist(head, (b.x, b.y)) < _AT_HEAD * scale:
                yield f"head: {label} at {a_name}'s head"
            if min(math.dist(hand, b.grip()) for hand in hands) < _AT_HAND * scale:
                yield f"hand: {label} at {a_name}'s hand"


def _direction(dx: float, dy: float) -> str:
    """Name the main direction of a step on the canvas, on which y grows downwards."""
    if abs(dx) >= abs(dy):
        return "right of" if dx > 0 else "left of"
    return "below" if dy > 0 else "above"


def _faces(a: Clipart, b: Clipart) -> bool:
    """Return whether a faces b. A picture faces right unless it is flipped."""
    return (b.x > a.x) != a.flip


def _interactions(child: Clipart, other: Clipart) -> Iterator[str]:
    """Yield what the child's pose or expression may have to do with another object."""
    pose, expression = _pose_and_expression(child)
    name, category = _name_and_category(other)
    is_for_play = category in ("ball", "child") or name == "frisbee"
    if is_for_play and _faces(child, other):
        yield f"{child.name} {pose} towards {name}"
        yield f"{child.name} {pose} towards {category}"
    if category in ("animal", "child") or name in ("rain", "lightning"):
        mood = "smiling" if expression == "laughing" else expression
        yield f"{child.name} {mood} with {name}"
    if name in _SEATS and pose.startswith("sitting") and abs(other.x - child.x) < _CLOSE:
        yield f"{child.name} sitting at {name}"
    if category == "child":
        other_pose, other_expression = _pose_and_expression(other)
        yield " and ".join(sorted([pose, other_pose]))
        yield " and ".join(sorted([expression, other_expression]))
