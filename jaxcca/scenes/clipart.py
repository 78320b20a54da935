"""The 58 objects of Abstract Scenes (Zitnick and Parikh 2013), and a scene made of them."""

from typing import NamedTuple

WIDTH, HEIGHT = 500, 400
SCALES = (1.0, 0.7, 0.49)  # by depth

SKY, LARGE, MIKE, JENNY, ANIMAL, CLOTHING, FOOD, TOY = range(8)  # the types of object

_ANIMALS = ("bear", "cat", "dog", "duck", "owl", "snake")
_HATS = ("baseball cap", "crown", "chef hat", "pirate hat", "winter hat", "propeller hat", "witch hat", "viking hat")
_GLASSES = ("purple glasses", "sunglasses")
_FOODS = ("pie", "pizza", "hot dog", "ketchup", "mustard", "hamburger", "drink")

# For each type: the prefix of its picture files, and its objects in order.
TYPES = (
    ("s", ("helicopter", "hot air balloon", "cloud", "sun", "lightning", "rain", "rocket", "airplane")),
    ("p", ("bee", "slide", "sandbox", "grill", "swing", "tent", "table", "pine tree", "oak tree", "apple tree")),
    ("hb0", ("mike",) * 35),
    ("hb1", ("jenny",) * 35),
    ("a", _ANIMALS),
    ("c", _HATS + _GLASSES),
    ("e", _FOODS),
    (
        "t",
        (
            *("baseball", "pail", "beach ball", "basketball", "soccer ball", "tennis ball", "football", "frisbee"),
            *("bat", "balloons", "glove", "shovel", "racket", "kite", "fire"),
        ),
    ),
)
CHILDREN = ("mike", "jenny")
# A child has a picture for each pose with each expression, in this order.
POSES = ("reaching", "raising both arms", "kicking", "running", "sitting upright", "sitting back", "waving")
EXPRESSIONS = ("angry", "laughing", "smiling", "sad", "surprised")

_CATEGORIES = {
    "child": CHILDREN,
    "weather": ("cloud", "sun", "lightning", "rain"),
    "aircraft": ("helicopter", "hot air balloon", "rocket", "airplane"),
    "tree": ("pine tree", "oak tree", "apple tree"),
    "equipment": ("bee", "slide", "sandbox", "grill", "swing", "tent", "table", "fire"),
    "animal": _ANIMALS,
    "hat": _HATS,
    "glasses": _GLASSES,
    "food": _FOODS,
    "ball": ("baseball", "beach ball", "basketball", "soccer ball", "tennis ball", "football"),
    "toy": ("pail", "frisbee", "bat", "balloons", "glove", "shovel", "racket", "kite"),
}
CATEGORY = {name: category for category, names in _CATEGORIES.items() for name in names}

Point = tuple[float, float]

# Head and both hands in each pose, from the centre of the full-size picture that faces right.
_BODIES: dict[str, tuple[tuple[Point, Point, Point], ...]] = {
    "mike": (
        ((-16, -68), (44, -5), (30, 6)),
        ((-12, -63), (-46, -100), (49, -90)),
        ((-18, -71), (-64, 22), (31, -1)),
        ((-12, -68), (41, -1), (-7, 13)),
        ((1, -44), (-69, 42), (68, 31)),
        ((-16, -39), (-81, 42), (26, 6)),
        ((-18, -68), (51, -52), (-40, 13)),
    ),
    "jenny": (
        ((-10, -68), (48, -3), (33, 8)),
        ((-4, -65), (-49, -82), (50, -80)),
        ((-24, -69), (-54, 24), (27, 0)),
        ((0, -68), (49, -12), (7, 9)),
        ((3, -41), (-61, -41), (59, 12)),
        ((-18, -42), (-74, 39), (30, 19)),
        ((0, -68), (-61, -66), (59, 8)),
    ),
}
# Where a thing is held, if that is far from its centre.
_GRIPS = {"bat": (-15, 50), "balloons": (0, 105), "kite": (-150, 125), "racket": (-35, 40), "pail": (0, -30)}


class Clipart(NamedTuple):
    """One picture in a scene.

    Attributes:
        type: From 0 to 7: sky, large, Mike, Jenny, animal, clothing, food or toy.
        number: Its position among the pictures of that type.
        x: Its centre's distance from the left, from 0 to 500.
        y: Its centre's distance from the top, from 0 to 400.
        depth: 0, 1 or 2; 0 is nearest.
        flip: Whether it faces left.
    """

    type: int
    number: int
    x: float
    y: float
    depth: int = 0
    flip: bool = False

    @property
    def name(self) -> str | None:
        """The object's name, or None if it is not one of the 58."""
        if not 0 <= self.type < len(TYPES):
            return None
        _, names = TYPES[self.type]
        return names[self.number] if 0 <= self.number < len(names) else None

    @property
    def file(self) -> str:
        """The name of its picture in the data set's Pngs folder."""
        prefix, _ = TYPES[self.type]
        return f"{prefix}_{self.number}s.png"

    def grip(self) -> Point:
        """Return where the object is held or worn.

        Returns:
            x and y on the canvas.
        """
        return self._place(_GRIPS.get(str(self.name), (0, 0)))

    def body(self) -> list[Point]:
        """Return where the parts of a child that touch things are.

        Returns:
            x and y of the head, and then of each hand.
        """
        pose = self.number // len(EXPRESSIONS)
        return [self._place(point) for point in _BODIES[str(self.name)][pose]]

    def _place(self, offset: Point) -> Point:
        """Return where a point lies on the canvas, given its offset in the full-size picture that faces right."""
        dx, dy = offset
        if self.flip:
            dx = -dx
        scale = SCALES[self.depth]
        return self.x + scale * dx, self.y + scale * dy


class Scene(NamedTuple):
    """A picture made of clip art.

    Attributes:
        objects: Its pieces.
    """

    objects: tuple[Clipart, ...]

    def names(self) -> set[str]:
        """Return what is in the scene.

        Returns:
            The names of its known objects.
        """
        return {item.name for item in self.objects if item.name}
