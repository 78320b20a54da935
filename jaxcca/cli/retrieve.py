"""`jaxcca retrieve`, which searches one view for the matches of another with a saved model."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

import jaxcca
from jaxcca._core.errors import InputError, printable, require_choice
from jaxcca.cli.options import (
    AsJson,
    Decimal,
    Delimiter,
    DropRows,
    Encoder,
    Encoding,
    Header,
    ModelFolder,
    Na,
    Transpose,
)

if TYPE_CHECKING:
    from jaxcca.cli.reading import Reader


def retrieve(
    folder: ModelFolder,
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
    as_json: AsJson = False,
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
    if from_view is None:
        from_view = 0 if to_view == 1 else _view_of_queries(fitted, queries, encoder)
    if to_view is None:
        to_view = 1 if from_view == 0 else 0
    for view in (from_view, to_view):
        require_choice("view", view, range(fitted.n_views))
    if (csls or csls_from) and fitted.metric() != "cosine":
        raise InputError("--csls corrects cosines, and this model scores by order; leave it out")
    reader = Reader(None, "error", header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder)
    search = _Search(fitted, reader, from_view, to_view, csls, as_json)

    uses_index = index or csls_from or exists(candidates, "index")
    if uses_index and evaluate:
        raise InputError("--evaluate searches both ways between two files; leave out any index and --csls-from")
    if uses_index:
        search.in_index(queries, search.open_index(candidates, csls_from, index), top)
    elif evaluate:
        search.evaluate(queries, candidates)
    else:
        search.in_file(queries, candidates, top)


def _view_of_queries(fitted: "jaxcca.Fitted", queries: Path, encoder: str | None) -> int:
    """Return 0, unless the model has photographs and the queries are not of view 0's kind."""
    if not encoder and not any(schema.encoder for schema in fitted.schemas.views):
        return 0
    are_sentences = not queries.is_dir()
    return 0 if fitted.is_text(0) == are_sentences else 1


class _Search(NamedTuple):
    """A model, the views of the queries and of the candidates, and how to read, score and print them."""

    fitted: "jaxcca.Fitted"
    reader: "Reader"
    from_view: int
    to_view: int
    csls: bool
    as_json: bool

    def read(self, path: Path, view: int) -> Any:
        """Return the sentences, the table or the photographs' features of one view."""
        inputs, _ = self.reader.read_like_training(self.fitted, {view: path})
        return inputs[view]

    def method(self, from_view: int, to_view: int) -> Any:
        return "csls" if self.csls else self.fitted.metric(from_view, to_view)

    def in_file(self, queries: Path, candidates: Path, top: int) -> None:
        """Print each query's best candidates."""
        query_rows = self.read(queries, self.from_view)
        candidate_rows = self.read(candidates, self.to_view)
        query_vectors = self.fitted.embed(query_rows, self.from_view)
        vectors = self.fitted.embed(candidate_rows, self.to_view)
        method = self.method(self.from_view, self.to_view)
        matches = jaxcca.retrieval.top_k(query_vectors, vectors, min(top, len(vectors)), method=method)
        texts = candidate_rows if self.fitted.is_text(self.to_view) else _file_names(candidate_rows)
        self.print_matches(matches, query_rows, lambda position: texts[position] if texts else None)

    def in_index(self, queries: Path, index: "jaxcca.Index", top: int) -> None:
        """Print each query's best candidates in an index."""
        if self.csls and "penalty" not in index._extras:
            raise InputError("an index takes CSLS's statistics from stored rows; build it with --csls-from FILE")
        rows = self.read(queries, self.from_view)
        matches = index.search(self.fitted, rows, min(top, len(index)), self.from_view)
        self.print_matches(matches, rows, index.sentence)

    def evaluate(self, queries: Path, candidates: Path) -> None:
        """Print how well each row of one file finds the same row of the other, in both directions."""
        views = self.from_view, self.to_view
        rows = self.read(queries, self.from_view), self.read(candidates, self.to_view)
        vectors = list(map(self.fitted.embed, rows, views))
        if len(vectors[0]) != len(vectors[1]):
            raise InputError(
                f"{queries} has {len(vectors[0])} rows and {candidates} has {len(vectors[1])}; "
                "--evaluate needs one match for each"
            )
        scores = {}
        for source, target in ((0, 1), (1, 0)):
            sentences = rows[target] if self.fitted.is_text(views[target]) else None
            method = self.method(views[source], views[target])
            direction = f"{views[source]}->{views[target]}"
            scores[direction] = jaxcca.metrics.retrieval_scores(
                vectors[source], vectors[target], sentences, method=method
            )
        if self.as_json:
            print(json.dumps(scores))
            return
        for direction, measures in scores.items():
            print(f"view {direction}", *(f"{name} {value:.4g}" for name, value in measures.items()), sep="  ")

    def print_matches(
        self, matches: "jaxcca.retrieval.Matches", query_rows: Any, text_of: Callable[[int], str | None]
    ) -> None:
        """Print a line for each match, or all of them as JSON."""
        if self.as_json:
            print(json.dumps({"indices": matches.indices.tolist(), "scores": matches.scores.tolist()}))
            return
        names = _file_names(query_rows)
        for query, (positions, scores) in enumerate(zip(*matches, strict=True)):
            for position, score in zip(positions, scores, strict=True):
                cells = [names[query] if names else query, position, f"{score:.4f}", text_of(position)]
                print(*(printable(str(cell), keep="") for cell in cells if cell is not None), sep="\t")

    def open_index(self, candidates: Path, typical: Path | None, kept: Path | None) -> "jaxcca.Index":
        """Return the index of the candidates, with CSLS's statistics from any `typical` queries.

        One that is in the folder `kept` is used again if it is of these very files, and is otherwise replaced.
        """
        from jaxcca.fitting.index import with_sentences
        from jaxcca.storage.folder import exists, require_writable

        if exists(candidates, "index"):
            if kept or typical:
                raise InputError(
                    f"{candidates} is an index already; --index and --csls-from go with a file of candidates"
                )
            index = jaxcca.Index.load(candidates)
            if index.view != self.to_view:
                raise InputError(f"the index in {candidates} holds view {index.view}; check --from-view and --to-view")
            return index

        source = self.describe_source([candidates, typical] if typical else [candidates])
        if kept:
            require_writable(kept, "index")
        if kept and exists(kept, "index"):
            index = jaxcca.Index.load(kept)
            index._require_model(self.fitted)
            if index._source == source:
                return index

        reference = self.fitted.embed(self.read(typical, self.from_view), self.from_view) if typical else None
        rows = self.read(candidates, self.to_view)
        index = jaxcca.Index.build(self.fitted, rows, self.to_view, reference=reference)
        names = _file_names(rows)
        if names:
            index = with_sentences(index, names)
        if kept:
            dataclasses.replace(index, _source=source).save(kept)
        return index

    def describe_source(self, paths: list[Path]) -> str:
        """Return a text that changes with the files' contents and with how they are read. An index saves it."""
        from jaxcca.cli.reading import Reader
        from jaxcca.data.files.lines import file_and_part

        files, parts = zip(*map(file_and_part, paths), strict=True)
        suffixes = [f":{part}" if part else "" for part in parts]
        source = repr(((self.from_view, self.to_view), suffixes, list(map(_digest, files))))
        if self.reader != Reader():
            source += repr(self.reader)
        return source + self.reader.encoder if self.reader.encoder else source


def _digest(path: str) -> str:
    """Return the digest of a file, or of the names and contents of the photographs in a folder."""
    from jaxcca.data.files.lines import opener
    from jaxcca.data.photographs import photographs_in

    if Path(path).is_dir():
        digests = {name: _digest(str(file)) for name, file in photographs_in(path).items()}
        return hashlib.sha256(repr(digests).encode()).hexdigest()
    with opener(path)() as file:
        return hashlib.sha256(file.read()).hexdigest()


def _file_names(rows: Any) -> list[str] | None:
    """Return the file names, if the rows are photographs."""
    return list(rows.index) if hasattr(rows, "iloc") and rows.index.name == "photograph" else None
