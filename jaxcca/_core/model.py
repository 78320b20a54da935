"""What every model provides, and the names that models are registered under."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import flax.linen as nn
from flax import struct

from jaxcca._core.errors import Count, InputError, brief, require_count, require_fields
from jaxcca._core.types import Pair

_MOST_VIEWS = 1000  # a longer list is more likely the rows of one view


class Traits(NamedTuple):
    """What `fit` must know of a model before it reads the rows. The defaults suit a deep model of two views."""

    # How the inputs are read.
    many_views: bool = False
    given_as: Literal["confound", "view"] | None = None  # what a Z is to the model, if it takes one
    allows_missing: bool = False  # a row may lack a view
    # What a list of strings becomes: n-gram features; those, unless the strings are short enough to be labels; or word
    # numbers, in all views but a pivot.
    strings_as: Literal["features", "labels", "tokens"] = "features"
    embeds_sparse: bool = False  # a sparse view gets an embedding table, so text can have a larger vocabulary
    needs_unit_variance: bool = False  # in every column, even one that few rows use

    # How Z is removed.
    splines: tuple[str | int, ...] | None = None  # columns of Z that get curves; () asks for none, whatever is left
    spline_dof: int = 5
    terms: str | None = None  # of Z, as a formula; no others are added
    given_network: nn.Module | None = None
    invariance: Any = 0.0  # if it is not 0, the scores are meant to be free of Z without Z

    # What the scores are for.
    distinct: bool = False  # no score is to be predictable from the earlier ones
    # The similarity that the outputs are trained for, if any. `embed` then gives the outputs, with no head.
    similarity: Literal["cosine", "centred cosine", "order"] | None = None

    # How it is trained.
    closed_form: "Model | None" = None  # a linear model that the transforms are suited to
    falls_back: bool = False  # on that closed form, since the user has left the encoders open
    batch_size: int = 256
    learning_rate: float = 2e-3
    min_gain: float = 1e-3  # in the validation score, for embedding tables to go on training

    @property
    def is_searched(self) -> bool:
        """Whether the user has left the terms of Z to `fit`."""
        return self.terms is None and self.splines != ()


def static(**options: Any) -> Any:
    """Declare a setting that fixes shapes or code. The other settings are leaves, which vmap can sweep."""
    return struct.field(pytree_node=False, **options)


def _tuples(value: Any) -> Any:
    """Turn nested lists into tuples, which jit can hash."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _may_be_traced(annotation: Any, default: Any) -> bool:
    """Say whether a setting holds a float or an array, to judge by its annotation or its default."""
    without_choices = re.sub(r"Literal\[.*?\]", "", str(annotation))
    return isinstance(default, float) or bool(re.search("float|Array|ndarray", without_choices))


class Model(struct.PyTreeNode):
    """The base of every model. It holds settings only: what is learned lives in the training state and in `Fitted`."""

    n_components: Count = static()

    needs_given: ClassVar[bool] = False
    many_views: ClassVar[bool] = False
    paper: ClassVar[dict[str, Any]] = {}  # its authors' settings, where those are not the defaults

    @classmethod
    def published(cls, n_components: int, **settings: Any) -> Self:
        """The authors' form. The manual's page on the models lists what still differs.

        Args:
            n_components: As in the model.
            settings: Any to set otherwise.

        Returns:
            The model.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        textbook = {"splines": ()} if "splines" in names else {}  # no paper searches for curves of Z
        return cls(n_components, **textbook | cls.paper | settings)

    def __init_subclass__(cls, **options: Any) -> None:
        # Only floats and arrays can be traced, so a user's other settings are static without being marked.
        for name, annotation in inspect.get_annotations(cls).items():
            default = vars(cls).get(name, dataclasses.MISSING)
            is_declared = isinstance(default, dataclasses.Field) or "ClassVar" in str(annotation)
            if not is_declared and not _may_be_traced(annotation, default):
                setattr(cls, name, static(default=default))
        # JAX takes two dataclasses with equal fields for one kind of tree, and jit could then run the other's code.
        cls.__annotations__ = inspect.get_annotations(cls) | {"_kind": type}
        cls._kind = static(default=cls, kw_only=True, repr=False)  # type: ignore[attr-defined]
        super().__init_subclass__(**options)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):
                object.__setattr__(self, name, _tuples(value))

    def validate(self) -> None:
        """Raise `InputError` for a setting that cannot be used."""
        require_fields(self)
        splines = settings(self).get("splines")
        terms = settings(self).get("terms")
        if not isinstance(splines, tuple | None):
            raise InputError(f'splines={splines!r} is not valid; give a list of columns of Z, as in ["age"]')
        if not isinstance(terms, str | None) or terms == "":
            raise InputError(f'terms={brief(terms)} is not valid; give a formula, as in "s(age) + sex*age + site"')
        if terms and splines:
            raise InputError("terms and splines both say how Z acts; write each spline in terms, as in s(age)")

    @property
    def traits(self) -> Traits:
        """What `fit` must know of this model. A subclass replaces the fields in which it differs."""
        curves = {name: value for name, value in vars(self).items() if name in ("splines", "spline_dof", "terms")}
        return Traits(self.many_views, "confound" if self.needs_given else None, **curves)

    def pairs(self, n_views: int) -> list[Pair]:
        """Return the pairs of views that the model ties together. Raise `InputError` if it cannot take that many."""
        if n_views < 2 or (n_views > 2 and not self.many_views):
            counts = "two views or more" if self.many_views else "two views"
            raise InputError(f"{type(self).__name__} takes {counts}, as in (x, y), but got {n_views}")
        return list(itertools.combinations(range(n_views), 2))


def require_inputs(model: Model, n_views: int, has_given: bool) -> None:
    """Raise `InputError` unless the model takes this many views, and a Z beside them if and only if `has_given`."""
    require_count("the number of views", n_views, 0, _MOST_VIEWS)
    model.pairs(n_views)
    name = type(model).__name__
    if model.needs_given and not has_given:
        raise InputError(f"{name} needs Z; pass given= (--given), or use a model that is not partial")
    if has_given and not model.needs_given:
        fix = "fit it as one more view" if model.traits.many_views else "use a partial model, such as PCCA"
        raise InputError(f"{name} would ignore Z; leave out given= (--given), or {fix}")


def settings(model: Model) -> dict[str, Any]:
    """Return the constructor's arguments, by name."""
    return {field.name: vars(model)[field.name] for field in dataclasses.fields(model) if field.name != "_kind"}


class Entry(NamedTuple):
    """A model of the zoo: a class, and the settings that its name stands for."""

    cls: type[Model]
    description: str
    settings: dict[str, Any]


REGISTERED: dict[str, Entry] = {}
M = TypeVar("M", bound=Model)


def register(name: str, description: str, **settings: Any) -> Callable[[type[M]], type[M]]:
    """Offer a class, with these settings, to the command line, `load` and the contract tests."""

    def add(cls: type[M]) -> type[M]:
        REGISTERED[name] = Entry(cls, description, settings)
        return cls

    return add
