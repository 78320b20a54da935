"""Candidates that are embedded once, and searched many times."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np

from jaxcca import retrieval
from jaxcca._core import memory, platforms
from jaxcca._core.errors import InputError, JaxccaWarning, require_choice, warn
from jaxcca._core.types import Dense, StrPath, Vector
from jaxcca.fitting.result import Fitted
from jaxcca.storage import folder

_CHUNK = 20_000  # rows whose features are in memory at once


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Index:
    """The vectors of a collection, and any sentences. Make one with `build` or `load`.

    Attributes:
        view: That of the candidates.
        vectors: Candidates × components. After `load` they stay on disk, and are read as they are searched. An
            accelerator gets a copy in the first search, and keeps it.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.CCA(n_components=20), (left, right))
    >>> jaxcca.Index.build(fitted, right).search(fitted, left[:5], k=3).indices.shape
    (5, 3)
    """

    view: int
    vectors: np.ndarray
    _extras: folder.Arrays  # any text as UTF-8 with each sentence's start, and any statistics for CSLS
    _model: str
    _source: str | None = None  # of the files, for the command line

    @classmethod
    def build(cls, fitted: Fitted, candidates: Any, view: int = 1, *, reference: Any = None) -> "Index":
        """Embed a collection.

        Args:
            fitted: The model.
            candidates: Rows of one view, in any form that `embed` takes.
            view: Its number, from 0.
            reference: Vectors of typical queries, from `embed`. With them, the index searches by CSLS.

        Returns:
            The index.
        """
        require_choice("view", view, range(fitted.n_views))
        if reference is not None and fitted.metric() != "cosine":
            raise InputError("CSLS corrects cosines, and this model scores by order; leave it out")
        candidates = fitted.schemas.views[view].as_rows(candidates)[0]
        vectors = _embed(fitted, candidates, view)
        extras: folder.Arrays = {}
        if reference is not None:
            extras["penalty"] = np.asarray(retrieval.csls_penalty(vectors, reference))
        index = cls(view, vectors, extras, _fingerprint(fitted))
        return with_sentences(index, candidates) if fitted.is_text(view) else index

    def search(self, fitted: Fitted, queries: Any, k: int = 1, view: int | None = None) -> retrieval.Matches:
        """Each query's best candidates. They do not depend on the other queries.

        Args:
            fitted: The model that built the index.
            queries: Rows of a view, or a lone one.
            k: How many for each.
            view: That of the queries; by default the first other than the candidates'.

        Returns:
            Queries × k positions among the candidates, and their similarities.
        """
        self._require_model(fitted)
        if view is None:
            view = 1 if self.view == 0 else 0
        vectors = np.atleast_2d(fitted.embed(queries, view))
        candidates, penalty = self._uploaded
        method = fitted.metric(view, self.view) if penalty is None else "csls"
        return retrieval.search(vectors, candidates, k, method, penalty)

    def sentence(self, position: int) -> str | None:
        """A candidate's text.

        Args:
            position: From `search`.

        Returns:
            The sentence, or None if the candidates were numbers.
        """
        if "text" not in self._extras:
            return None
        position = range(len(self))[position]  # a negative one counts from the end, and one beyond is an IndexError
        start, stop = self._extras["starts"][position : position + 2]
        return self._extras["text"][start:stop].tobytes().decode("utf-8", "surrogatepass")

    def save(self, path: StrPath) -> None:
        """Write the index. If that fails, one that was there stays intact.

        Args:
            path: A folder, which may be the model's.
        """
        contents = {"view": self.view, "model": self._model, "source": self._source}
        folder.write(path, "index", contents, {"vectors": self.vectors} | self._extras, mapped=True)

    @classmethod
    def load(cls, path: StrPath) -> "Index":
        """Open what `save` wrote.

        Args:
            path: The folder.

        Returns:
            The index.
        """
        _, contents, arrays = folder.read(path, "index")
        with folder.interpreting(path, "index"):
            return cls(contents["view"], arrays.pop("vectors"), arrays, contents["model"], contents["source"])

    @functools.cached_property
    def _uploaded(self) -> tuple[Dense, Vector | None]:
        """The vectors and any penalty, on the device for every later search. Too many are sent a part at a time."""
        arrays = self.vectors, self._extras.get("penalty")
        if platforms.current().is_accelerator:
            stays = memory.fits_on_device(arrays, copies=2)
        else:  # a CPU reads a mapped file where it is, and would copy any other array
            stays = isinstance(self.vectors.base, np.memmap) and 2 * self.vectors.nbytes < memory.capacity()
        with jax.core.eval_context():
            return jax.device_put(arrays) if stays else arrays

    def _require_model(self, fitted: Fitted) -> None:
        if _fingerprint(fitted) != self._model:
            raise InputError("the index was made by another model; use that one, or build a new index in a new folder")

    def __len__(self) -> int:
        return len(self.vectors)

    def __repr__(self) -> str:
        method = ", CSLS" if "penalty" in self._extras else ""
        return f"Index({len(self):,} candidates of view {self.view}{method})"


def with_sentences(index: Index, sentences: Any) -> Index:
    """Store a text with each candidate, such as the sentence itself or a file name."""
    encoded = [sentence.encode("utf-8", "surrogatepass") for sentence in sentences]
    texts = {"text": np.frombuffer(b"".join(encoded), np.uint8), "starts": np.cumsum([0, *map(len, encoded)])}
    return dataclasses.replace(index, _extras=index._extras | texts)


def _fingerprint(fitted: Fitted) -> str:
    """Return a digest of a model. The heads are fitted last, so they differ if anything before them does."""
    arrays = [fitted.correlations, *(head.scores.weights for head in fitted.heads)]
    return folder.digest(np.asarray(x, np.float32) for x in arrays)


def _embed(fitted: Fitted, candidates: Any, view: int) -> np.ndarray:
    """Return the candidates' vectors. Many sentences go a chunk at a time, with one warning for all the chunks."""
    if not fitted.is_text(view) or len(candidates) <= _CHUNK:
        return np.asarray(fitted.embed(candidates, view), np.float32)
    vectors = np.empty((len(candidates), len(fitted.correlations)), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxccaWarning)
        first_warned = None
        for start in range(0, len(vectors), _CHUNK):
            vectors[start : start + _CHUNK] = fitted.embed(list(candidates[start : start + _CHUNK]), view)
            if caught and first_warned is None:
                first_warned = start
    if caught:
        later = f" (and likewise in {len(caught) - 1} later parts)" if len(caught) > 1 else ""
        warn(f"counting from candidate {first_warned}, in the next {_CHUNK:,}{later}: {caught[0].message}")
    return vectors
