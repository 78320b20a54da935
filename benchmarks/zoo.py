"""What the experiments share: fitting every model over seeds, and a table of means and spreads."""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np

import jaxcca
from benchmarks.common import machine, print_table
from jaxcca import DeepModel
from jaxcca._core.model import Model
from jaxcca._fit.zoo import lookup


def build(name: str, n_components: int, **settings) -> Model:
    """A model by its name on the command line."""
    cls, _, fixed = lookup(name)
    return cls(n_components, **fixed | settings)


def fit(model: Model, views: Sequence, given, seed: int, **training) -> jaxcca.Fitted:
    """Z goes to partial models as the condition, to pivot models and GCCA as a view, and not to the rest."""
    is_view = given is not None and (model.has_pivot or isinstance(model, jaxcca.GCCA))
    views, given = (*views, given) if is_view else views, given if model.needs_given else None
    if not isinstance(model, DeepModel):
        return jaxcca.fit(model, views, given, text=training.get("text"))
    if isinstance(held := training.get("validation"), tuple):
        training["validation"] = held[: len(views) + model.needs_given]
    return jaxcca.fit(model, views, given, seed=seed, **training)


def experiment(
    description: str, models: dict[str, Model | None], columns: dict[str, str], run: Callable, arguments=None
) -> None:
    """Print the mean ± the standard deviation over seeds of `run(name, model, seed)`, which gives one number a column.

    A model in closed form has no seed, and runs once. `columns` maps each heading to a number format.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=list(models), help=", ".join(models))
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(arguments), []
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    for name in options.models:
        begun, seeds = time.perf_counter(), range(options.seeds if isinstance(models[name], DeepModel) else 1)
        found = np.array([run(name, models[name], seed) for seed in seeds])
        cells = [
            f"{own.mean():{form}}" + (f" ± {own.std(ddof=1):{form}}" if len(own) > 1 else "")
            if np.isfinite(own).all()
            else "n/a"
            for own, form in zip(found.T, columns.values(), strict=True)
        ]
        rows.append([name, *cells])
        print(*rows[-1], f"({time.perf_counter() - begun:.0f} s)", sep=" | ", file=sys.stderr, flush=True)
    print(f"{machine()}\n")
    print_table(["model", *columns], rows)


def both_ways(fitted: jaxcca.Fitted, x, y, sentences: bool = False) -> list[dict[str, float]]:
    """Retrieval scores from view 0 to view 1, and back."""
    rows, vectors = (x, y), (fitted.embed(x, 0), fitted.embed(y, 1))
    return [
        jaxcca.metrics.retrieval_scores(
            vectors[a], vectors[b], rows[b] if sentences else None, method=fitted.metric(a, b)
        )
        for a, b in ((0, 1), (1, 0))
    ]
