"""What `jaxcca fit` finds beside the model: tuning, held-out correlations, tests, intervals and stability."""

import dataclasses
import sys
from typing import Any, NamedTuple

import jaxcca
from jaxcca._core.errors import printable


@dataclasses.dataclass
class Call:
    """The command's words, and the warnings that it has given so far."""

    words: list[str]
    warnings: list[str] = dataclasses.field(default_factory=list)

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        self.warnings.append(str(message))
        print(printable(f"warning: {message}"), file=sys.stderr)


class Request(NamedTuple):
    """None leaves a part out. An empty `grid` is the model's default one."""

    grid: dict[str, Any] | None
    folds: int | str | None
    permutations: Any
    intervals: int | None
    stability: int | None
    seed: int
    early_stop: bool
    score: Any

    @property
    def refits(self) -> bool:
        return any(
            own is not None for own in (self.grid, self.folds, self.permutations, self.intervals, self.stability)
        )


class Table(NamedTuple):
    heading: str
    frame: Any
    printed: bool = True  # one with a row for each column is too long for that


class Findings(NamedTuple):
    model: Any
    design: dict[str, Any]  # the arguments that say how the rows were sampled
    tables: dict[str, Table]
    pictures: dict[str, Any]  # what the function of that name in `plot` takes
    methods: list[str]  # a sentence for each part


def find(model: Any, views: Any, given: Any, design: dict[str, Any], request: Request) -> Findings:
    from jaxcca._core.model import settings

    inference, tables, pictures, methods = jaxcca.inference, {}, {}, []
    options: dict[str, Any] = design | {"seed": request.seed}
    folds: dict[str, Any] = {"folds": 5 if request.folds is None else request.folds}
    if request.grid is not None:
        model, tried = inference.tune(
            model, views, given, grid=request.grid or None, score=request.score, **folds, **options
        )
        chosen = ", ".join(f"{name}={settings(model)[name]}" for name in tried.index.names)
        measure = "correlations" if request.score == "correlation" else "balanced error"
        tables["cross_validation"] = Table(f"Held-out {measure} by setting; {chosen} was chosen", tried)
        scheme = "leave-one-out" if folds["folds"] == "loo" else f"{folds['folds']}-fold"
        methods.append(
            f"We chose {chosen} from {len(tried)} settings, by their {measure} in {scheme} cross-validation."
        )
        pictures["tuning"] = tried
    if request.grid is not None or request.folds is not None:
        heading = "Held-out correlations by fold" + ", a little high for the choice" * (request.grid is not None)
        by_fold = inference.cross_validate(model, views, given, **folds, **options)
        tables["folds"] = Table(f"{heading}; {by_fold.attrs['method']}", by_fold)
    if request.permutations is not None:
        draws: dict[str, Any] = {"permutations": request.permutations, "early_stop": request.early_stop}
        pictures["correlations"] = test = inference.permutation_test(model, views, given, **draws, **options)
        heading = f"Permutation test that this component and all later ones are zero,\n{str(test).splitlines()[-1]}"
        tables["permutation_test"] = Table(heading, test.table)
        methods.append(
            "Each component was tested together with all later ones (Winkler et al. 2020), against "
            f"{len(test.null):,} {test.method.partition(';')[0]}."
        )
    if request.intervals is not None:
        found = inference.bootstrap(model, views, given, draws=request.intervals, **options)
        tables["intervals"] = Table(
            f"95% intervals for the correlations; {found.correlations.attrs['method']}", found.correlations
        )
        pictures["loadings"] = found.loadings
        methods.append(f"Intervals for the loadings are percentiles of {request.intervals:,} bootstrap draws.")
    if request.stability is not None:
        pictures["stability"] = inference.stability(model, views, given, draws=request.stability, **options)
        for view, frame in enumerate(pictures["stability"]):
            frame = frame.sort_values(list(frame.columns), ascending=False).rename_axis(index="column")
            heading = f"Share of half-samples that select each column of {_name(views, view)}"
            tables[f"stability_{view}"] = Table(heading, frame[frame.any(axis=1)])
        methods.append(f"To judge its stability, the selection was repeated on {request.stability:,} half-samples.")
    return Findings(model, design, tables, pictures, methods)


def interval_tables(intervals: Any, fitted: "jaxcca.Fitted") -> dict[str, Table]:
    return {
        f"loading_intervals_{view}": Table(
            f"95% intervals for the loadings of {name}", frame.rename_axis(index=["column", "component"]), printed=False
        )
        for view, (name, frame) in enumerate(zip(fitted.summary().views, intervals, strict=False))
    }


def _name(views: Any, view: int) -> str:
    return list(views)[view] if isinstance(views, dict) else f"view {view}"


def with_exchange(design: dict[str, Any], exchange: str | None) -> dict[str, Any]:
    """Blocks that move whole are groups, in every part of the analysis."""
    if exchange is None:
        return design
    from jaxcca.inference.study import blocks_and_groups

    ways = [way.strip().lower() for way in exchange.split(",")]
    blocks, groups = blocks_and_groups(
        design["blocks"], ways if len(ways) > 1 else ways[0], design["groups"], design["blocks"]
    )
    return design | {"blocks": blocks, "groups": groups}
