"""A trained captioner, and decoding with it."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._formulas.affine import Affine
from jaxcca._runtime import devices
from jaxcca._runtime.memory import require_memory
from jaxcca.caption.inputs import Reader
from jaxcca.caption.settings import LEARNED, Settings
from jaxcca.decode import tables
from jaxcca.decode.anneal import Objective, Trace
from jaxcca.decode.ngrams import Words
from jaxcca.decode.phrases import PhraseTable
from jaxcca.decode.search import Pool, by_inputs, choose_starts, search


class Decoded(NamedTuple):
    """The result of `Captioner.search`.

    Attributes:
        captions: For each input, its best distinct captions, best first.
        scores: The decoder's objective for each of those.
        at_limit: Marks inputs whose best caption has `max_length` words.
        trace: If asked for, arrays of inputs × chains × proposals.
    """

    captions: list[list[str]]
    scores: list[list[float]]
    at_limit: np.ndarray
    trace: Trace | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Captioner:
    """What `train` and `load` return.

    Attributes:
        settings: Those that it learned with, and searches with.
    """

    settings: Settings
    _reader: Reader
    _project: Affine
    _sentences: list[Words]
    _table: PhraseTable
    _vectors: np.ndarray
    _compiled: dict[tuple[float, ...], tuple[tables.Tables, Pool]] = dataclasses.field(default_factory=dict)

    @property
    def n_components(self) -> int:
        """m: that of the settings, or as many as the data had."""
        return min(self.settings.n_components, self._vectors.shape[1])

    @functools.cached_property
    def min_length(self) -> int:
        return self.settings.min_length or min(self._length(0.05), self.settings.max_length or math.inf)  # type: ignore[return-value]

    @functools.cached_property
    def max_length(self) -> int:
        return self.settings.max_length or self._length(0.999) + 1

    def _length(self, quantile: float) -> int:
        return int(np.quantile([len(words) for words in self._sentences], quantile, method="nearest"))

    @property
    def phrases(self) -> list[str]:
        return self._table.texts()

    @property
    def feature_names(self) -> list[str] | None:
        return self._reader.schema.columns

    @property
    def training_captions(self) -> list[str]:
        return [" ".join(words) for words in self._sentences]

    def replace(self, **changes: Any) -> "Captioner":
        """Change the search, without training again.

        Args:
            changes: Settings for the search, or a smaller `n_components`.

        Returns:
            A new captioner.
        """
        known = [field.name for field in dataclasses.fields(Settings) if field.name not in LEARNED]
        if fixed := [name for name in changes if name not in known]:
            raise InputError(f"{fixed[0]} cannot change after training; train again, or change one of {known}")
        settings = dataclasses.replace(self.settings, **changes)
        if settings.n_components > max(self.settings.n_components, self._vectors.shape[1]):
            raise InputError(f"this captioner has {self._vectors.shape[1]} components; train again for more")
        return dataclasses.replace(self, settings=settings)

    def decode(self, inputs: Any, *, seed: int = 0, mesh: Mesh | None = None) -> list[str]:
        """Write captions. Each depends on its input and the seed, and not on the other inputs.

        Args:
            inputs: A list, of the kind that it was trained on.
            seed: Fixes the chains' random numbers.
            mesh: Devices that split the inputs.

        Returns:
            A caption for each input.
        """
        return [captions[0] for captions in self.search(inputs, seed=seed, mesh=mesh).captions]

    def search(
        self, inputs: Any, *, n_best: int = 1, trace: bool = False, seed: int = 0, mesh: Mesh | None = None
    ) -> Decoded:
        """As `decode`, with the runners-up and the course of the search.

        Args:
            inputs: A list, of the kind that it was trained on.
            n_best: How many distinct captions to keep, if the chains met that many.
            trace: Keep each chain's temperature, objective and acceptances.
            seed: Fixes the chains' random numbers.
            mesh: Devices that split the inputs.

        Returns:
            The captions, their objectives and any trace.
        """
        require_count("n_best", n_best)
        require_count("seed", seed, 0)
        settings, key = self.settings, jax.random.key(seed)
        u, temperatures, sharding = self._directions(inputs), settings.temperatures(), devices.by_rows(mesh, local=True)
        require_memory(18 * trace * len(u) * settings.chains * settings.steps, "this trace", "trace fewer inputs")
        language, pool = devices.replicate(self._language(), sharding)

        def run(u: np.ndarray) -> tuple:
            starts = choose_starts(pool, self._objective(u), key, settings.chains, settings.start == "best")
            return search(language, self._objective(u), starts, temperatures, key, n_best, trace)

        best, steps = by_inputs(run, u, settings.chains, sharding)
        found = [self._ranked(tokens, scores, n_best) for tokens, scores in zip(*best, strict=True)]
        at_limit = np.array([len(next(iter(ranked)).split()) == self.max_length for ranked in found])
        if at_limit.any():
            warn(
                f"{at_limit.sum()} caption(s) reached max_length={self.max_length}, first at position "
                f"{at_limit.argmax()}; they are whole, but a longer one may score more: lower eta, or raise max_length"
            )
        return Decoded([list(ranked) for ranked in found], [list(ranked.values()) for ranked in found], at_limit, steps)

    def retrieve(self, inputs: Any) -> list[str]:
        """Choose among the training captions, with no search.

        Args:
            inputs: A list, of the kind that it was trained on.

        Returns:
            The best one for each input.
        """
        pool, key = self._language()[1], jax.random.key(0)
        best = by_inputs(lambda u: choose_starts(pool, self._objective(u), key, 1, True), self._directions(inputs), 1)
        return [self._table.grams.text(tokens[0]) for tokens in best]

    def _objective(self, u: Any) -> Objective:
        settings = self.settings
        return Objective(u, float(settings.eta), float(settings.fluency), settings.cool_eta, self.min_length)

    def _directions(self, inputs: Any) -> np.ndarray:
        """u(x) at length 1, or 0 for an input with no features."""
        x = self._reader.read(inputs, self.settings)
        project = self._project._replace(weights=self._project.weights[:, : self.n_components])
        # A dense product may round a row differently in another batch.
        u = project(x, np.float64) if sparse.issparse(x) else np.vstack([project(row[None], np.float64) for row in x])
        if sparse.issparse(x):
            u[abs(x).sum(1) == 0] = 0
        u /= np.maximum(np.abs(u).max(1, keepdims=True), 1e-300)
        return (u / np.maximum(np.linalg.norm(u, axis=1, keepdims=True), 1)).astype(np.float32)

    def _language(self) -> tuple[tables.Tables, Pool]:
        if (
            shape := (self.n_components, self.min_length, self.max_length, self.settings.strictness)
        ) not in self._compiled:
            short = sorted({words for words in self._sentences if self.min_length <= len(words) <= self.max_length})
            if not short:
                raise InputError(
                    f"no training caption has {self.min_length} to {self.max_length} words; widen the limits"
                )
            vectors = self._vectors[:, : self.n_components]
            language = tables.build(self._table, vectors, self.settings.order, self.settings.strictness)
            self._compiled.clear()
            self._compiled[shape] = language, Pool.of(language, self._table.grams.encode(short, self.max_length))
        return self._compiled[shape]

    def _ranked(self, tokens: np.ndarray, scores: np.ndarray, count: int) -> dict[str, float]:
        tokens, scores, ranked = tokens.reshape(scores.size, -1), scores.ravel(), dict[str, float]()
        for i in np.argsort(-scores, kind="stable"):
            if len(ranked) == count or scores[i] == -np.inf:
                break
            ranked.setdefault(self._table.grams.text(tokens[i]), float(scores[i]))
        return ranked

    def __repr__(self) -> str:
        sizes = f"{len(self._project.weights):,} features, {len(self._vectors):,} phrases"
        return f"Captioner({sizes}, {self.n_components} components, from {len(self._sentences):,} captions)"
