"""`jaxcca retrieve`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxcca
from jaxcca._core.errors import InputError, require_choice
from jaxcca.cli.reading import like_training


def retrieve(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model that `jaxcca fit --out` saved.")],
    queries: Annotated[Path, Argument(metavar="QUERIES", help="Sentences or a table, as in training.")],
    candidates: Annotated[Path, Argument(metavar="CANDIDATES", help="The same, of the other view.")],
    from_view: Annotated[int, Option(min=0, help="The view of the queries: 0 for A, 1 for B.")] = 0,
    to_view: Annotated[int | None, Option(min=0, help="That of the candidates.", show_default="B, or A from B")] = None,
    top: Annotated[int, Option(min=1, help="Candidates for each query.")] = 1,
    csls: Annotated[bool, Option("--csls", help="Discount candidates that are near every query.")] = False,
    evaluate: Annotated[
        bool,
        Option("--evaluate", help="Line i matches line i: print R@k, MRR and BLEU+1, in both directions."),
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find each query's best candidates.

    Prints query, candidate, score and any text, with tabs between. Lines count from 0.
    """
    fitted, views = jaxcca.load(folder), (from_view, int(not from_view) if to_view is None else to_view)
    for view in views:
        require_choice("view", view, range(fitted.n_views))
    if csls and fitted.metric() != "cosine":
        raise InputError("--csls corrects cosines, and this model scores by order; leave it out")
    methods: Any = ["csls" if csls else fitted.metric(*way) for way in (views, views[::-1])]
    items = [like_training(fitted, {view: path})[0] for view, path in zip(views, (queries, candidates), strict=True)]
    if evaluate and len(items[0]) != len(items[1]):
        raise InputError(
            f"{queries} has {len(items[0])} rows and {candidates} has {len(items[1])}; "
            "--evaluate needs one match for each"
        )
    vectors = [fitted.embed(rows, view) for rows, view in zip(items, views, strict=True)]
    texts = [rows if fitted.is_text(view) else None for rows, view in zip(items, views, strict=True)]

    if evaluate:
        scores = {
            f"{views[a]}->{views[b]}": jaxcca.metrics.retrieval_scores(
                vectors[a], vectors[b], texts[b], method=methods[a]
            )
            for a, b in ((0, 1), (1, 0))
        }
        print(json.dumps(scores) if as_json else _table(scores))
        return
    matches = jaxcca.retrieval.top_k(vectors[0], vectors[1], min(top, len(vectors[1])), method=methods[0])
    if as_json:
        print(json.dumps({"indices": matches.indices.tolist(), "scores": matches.scores.tolist()}))
        return
    for query, row in enumerate(zip(*matches, strict=True)):
        for index, score in zip(*row, strict=True):
            print(query, index, f"{score:.4f}", *([texts[1][index]] if texts[1] else []), sep="\t")


def _table(scores: dict[str, dict[str, float]]) -> str:
    return "\n".join(
        f"view {direction}  " + "  ".join(f"{name} {value:.4g}" for name, value in row.items())
        for direction, row in scores.items()
    )
