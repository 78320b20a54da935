"""`jaxcca retrieve`."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxcca
from jaxcca._core.errors import InputError, printable, require_choice
from jaxcca.cli.options import Decimal, Delimiter, DropRows, Encoder, Encoding, Header, Na, Transpose


def retrieve(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model that `jaxcca fit --out` saved.")],
    queries: Annotated[Path, Argument(metavar="QUERIES", help="Sentences, a table or photographs, as in training.")],
    candidates: Annotated[Path, Argument(metavar="CANDIDATES", help="The same, of the other view; or an index.")],
    from_view: Annotated[
        int | None,
        Option(min=0, help="The view of the queries: 0 for A, 1 for B.", show_default="A, or as photographs show"),
    ] = None,
    to_view: Annotated[int | None, Option(min=0, help="That of the candidates.", show_default="B, or A from B")] = None,
    top: Annotated[int, Option(min=1, help="Candidates for each query.")] = 1,
    csls: Annotated[bool, Option("--csls", help="Discount candidates that are near every query.")] = False,
    csls_from: Annotated[
        Path | None, Option(metavar="FILE", help="CSLS from these typical queries, so no result depends on the others.")
    ] = None,
    index: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the candidates' vectors here, and use them again next time.")
    ] = None,
    evaluate: Annotated[
        bool,
        Option("--evaluate", help="Line i matches line i: print R@k, MRR and BLEU+1, in both directions."),
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    encoding: Encoding = None,
    na: Na = None,
    drop_rows: DropRows = None,
    encoder: Encoder = None,
) -> None:
    """Find each query's best candidates.

    Prints query, candidate, score and any text, with tabs between. Lines count from 0, and a photograph has its
    file name.
    """
    from jaxcca.cli.reading import Reader
    from jaxcca.storage.folder import exists

    fitted = jaxcca.load(folder)
    if from_view is None:  # a folder of queries holds photographs, and beside photographs any others are sentences
        has_photographs = encoder or any(schema.encoder for schema in fitted.schemas.views)
        from_view = int(bool(has_photographs) and fitted.is_text(0) == queries.is_dir() and to_view != 1)
    views = from_view, int(not from_view) if to_view is None else to_view
    reader = Reader(None, "error", header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder)
    for view in views:
        require_choice("view", view, range(fitted.n_views))
    if (csls or csls_from) and fitted.metric() != "cosine":
        raise InputError("--csls corrects cosines, and this model scores by order; leave it out")
    if index or csls_from or exists(candidates, "index"):
        if evaluate:
            raise InputError("--evaluate searches both ways between two files; leave out any index and --csls-from")
        found = _indexed(fitted, views, candidates, csls_from, index, reader)
        if csls and "penalty" not in found._extras:
            raise InputError("an index takes CSLS's statistics from stored rows; build it with --csls-from FILE")
        rows = reader.like_training(fitted, {from_view: queries})[0]
        return _print(
            found.search(fitted, rows, min(top, len(found)), from_view), _names(rows), found.sentence, as_json
        )

    methods: Any = ["csls" if csls else fitted.metric(*way) for way in (views, views[::-1])]
    items = [reader.like_training(fitted, {views[i]: path})[0] for i, path in enumerate((queries, candidates))]
    vectors = [fitted.embed(rows, view) for rows, view in zip(items, views, strict=True)]
    if evaluate and len(vectors[0]) != len(vectors[1]):
        raise InputError(
            f"{queries} has {len(vectors[0])} rows and {candidates} has {len(vectors[1])}; "
            "--evaluate needs one match for each"
        )
    texts = [rows if fitted.is_text(view) else None for rows, view in zip(items, views, strict=True)]
    if not evaluate:
        matches = jaxcca.retrieval.top_k(vectors[0], vectors[1], min(top, len(vectors[1])), method=methods[0])
        shown = texts[1] or _names(items[1])
        return _print(matches, _names(items[0]), lambda i: shown and shown[i], as_json)
    scores = {
        f"{views[a]}->{views[b]}": jaxcca.metrics.retrieval_scores(vectors[a], vectors[b], texts[b], method=methods[a])
        for a, b in ((0, 1), (1, 0))
    }
    print(json.dumps(scores) if as_json else _table(scores))


def _indexed(
    fitted: "jaxcca.Fitted",
    views: tuple[int, int],
    candidates: Path,
    typical: Path | None,
    kept: Path | None,
    reader: Any,
) -> "jaxcca.Index":
    """The index in `kept` is used again if it is of these very files, and else replaced."""
    from jaxcca.data.files.lines import file_and_part
    from jaxcca.fitting.index import with_sentences
    from jaxcca.storage import folder

    if folder.exists(candidates, "index"):
        if kept or typical:
            raise InputError(f"{candidates} is an index already; --index and --csls-from go with a file of candidates")
        if (found := jaxcca.Index.load(candidates)).view != views[1]:
            raise InputError(f"the index in {candidates} holds view {found.view}; check --from-view and --to-view")
        return found
    files = [file_and_part(path)[0] for path in (candidates, typical) if path]
    picked = [str(path).removeprefix(file) for path, file in zip((candidates, typical), files, strict=False)]
    source = repr((views, picked, list(map(_digest, files))))
    source += f"{reader}{reader.encoder or ''}" * (reader != type(reader)())
    if kept:
        folder.require_writable(kept, "index")
    if kept and folder.exists(kept, "index"):
        (found := jaxcca.Index.load(kept))._require_model(fitted)
        if found._source == source:
            return found
    reference = typical and fitted.embed(reader.like_training(fitted, {views[0]: typical})[0], views[0])
    rows = reader.like_training(fitted, {views[1]: candidates})[0]
    found = jaxcca.Index.build(fitted, rows, views[1], reference=reference)
    if names := _names(rows):
        found = with_sentences(found, names)
    if kept:
        dataclasses.replace(found, _source=source).save(kept)
    return found


def _digest(path: str) -> str:
    """Digest a file, or the names and contents of the photographs in a folder."""
    from jaxcca.data.files.lines import read_bytes
    from jaxcca.data.photographs import photographs_in

    if Path(path).is_dir():
        contents = repr({name: _digest(str(file)) for name, file in photographs_in(path).items()}).encode()
        return hashlib.sha256(contents).hexdigest()
    return hashlib.sha256(read_bytes(path)).hexdigest()


def _names(rows: Any) -> list[str] | None:
    """Return the file names, if the rows are photographs."""
    return list(rows.index) if hasattr(rows, "iloc") and rows.index.name == "photograph" else None


def _print(matches: Any, names: list[str] | None, sentence: Callable[[int], Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"indices": matches.indices.tolist(), "scores": matches.scores.tolist()}))
        return
    for query, row in enumerate(zip(*matches, strict=True)):
        for position, score in zip(*row, strict=True):
            cells = names[query] if names else query, position, f"{score:.4f}", sentence(position)
            print(*(printable(str(cell), keep="") for cell in cells if cell is not None), sep="\t")


def _table(scores: dict[str, dict[str, float]]) -> str:
    return "\n".join(
        f"view {direction}  " + "  ".join(f"{name} {value:.4g}" for name, value in row.items())
        for direction, row in scores.items()
    )
