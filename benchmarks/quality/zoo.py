"""What the experiments share: one tuning budget for every model, seeds, and a table that survives an interruption."""

import argparse
import functools
import hashlib
import json
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import jaxcca
from benchmarks.common import print_table
from jaxcca import DeepModel
from jaxcca._core.model import Model
from jaxcca.fitting.zoo import lookup

# A model's first trial is its default. The rest take these values, in order, for the first setting that it has.
TRIALS = {
    "neighbours": (50, 10, 100),
    "bound": (0.8, 0.3, 0.15),
    "keep": (200, 50, 20),
    "ridge": (0.1, 0.01, 1.0),
}
LEARNING_RATES = (8e-4, 5e-3, 3e-4)


def build(name: str, n_components: int, **settings) -> Model:
    """A model by its name on the command line."""
    cls, _, fixed = lookup(name)
    return cls(n_components, **fixed | settings)


def fit(model: Model, views: Sequence, given, seed: int, **training) -> jaxcca.Fitted:
    """Z goes to partial models as the condition; to pivot models and GCCA as a view; and not to the rest."""
    if model.many_views and hasattr(model, "partial"):
        model = model.replace(partial=False)
    is_view = given is not None and model.traits.given_as == "view"
    views, given = (*views, given) if is_view else views, given if model.needs_given else None
    if not isinstance(model, DeepModel):
        return jaxcca.fit(model, views, given, text=training.get("text"))
    if isinstance(held := training.get("validation"), tuple):
        training["validation"] = held[: len(views) + model.needs_given]
    return jaxcca.fit(model, views, given, seed=seed, **training)


def trials(model: Model) -> list[tuple[Model, dict]]:
    """Each is a model and options for `fit`."""
    if isinstance(model, DeepModel):
        return [(model, {}), *((model, {"learning_rate": rate}) for rate in LEARNING_RATES)]
    name = next((name for name in TRIALS if hasattr(model, name)), None)
    return [(model, {}), *((model.replace(**{name: value}), {}) for value in TRIALS.get(name, ()))]


@functools.cache
def _folder() -> Path:
    """For finished runs. It is named by the code, so that no edit can meet a stale figure."""
    files = (path for own in (jaxcca.__file__, __file__) for path in sorted(Path(own).parent.rglob("*.py")))
    return Path(".experiments", _digest(b"".join(path.read_bytes() for path in files)))


def path_for(key: object) -> Path:
    return _folder() / _digest(repr(key).encode())


def remembered(key: object, run: Callable[[], list]) -> list:
    path = path_for(key).with_suffix(".json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(".draft")).write_text(json.dumps(run(), default=float))
        draft.replace(path)
    return json.loads(path.read_text())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def experiment(
    description: str,
    models: dict[str, Model],
    columns: dict[str, str],
    run: Callable,
    seeds: int,
    budget: int = 2,
    arguments=None,
) -> None:
    """`run(name, model, seed, **options)` gives a validation score, and then a number for each of the `columns`.

    The trial with the best score on seed 0 is run on the other seeds. A model in closed form has no seed.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=list(models), help=", ".join(models))
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument(
        "--trials", type=int, default=budget, choices=range(1, 5), help="settings to try for each model"
    )
    options, rows = parser.parse_args(arguments), []
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)

    def result(name: str, seed: int, trial: tuple[Model, dict]) -> list[float]:
        return remembered((description, name, seed, trial), lambda: run(name, trial[0], seed, **trial[1]))

    for name in options.models:
        begun, count = time.perf_counter(), options.seeds if isinstance(models[name], DeepModel) else 1
        best = max(trials(models[name])[: options.trials], key=lambda trial: result(name, 0, trial)[0])
        found = np.array([result(name, seed, best)[1:] for seed in range(count)])
        cells = [
            f"{own.mean():{form}}" + (f" ± {own.std(ddof=1):{form}}" if len(own) > 1 else "")
            if np.isfinite(own).all()
            else ""
            for own, form in zip(found.T, columns.values(), strict=True)
        ]
        rows.append([name, *cells])
        print(*rows[-1], f"({time.perf_counter() - begun:.0f} s)", sep=" | ", file=sys.stderr, flush=True)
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


def mean_of(key: str, both: list[dict[str, float]]) -> float:
    return float(np.mean([scores[key] for scores in both]))
