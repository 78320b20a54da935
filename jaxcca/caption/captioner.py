"""A trained captioner, and decoding with it."""

import dataclasses
import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from jaxcca._core import devices
from jaxcca._core.compiling import compiled
from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.memory import require_memory
from jaxcca.caption.consensus import Consensus
from jaxcca.caption.energy import Query, Scoring
from jaxcca.caption.inputs import Reader
from jaxcca.caption.lengths import Lengths
from jaxcca.caption.required import read_required
from jaxcca.caption.search import Pool, best_starts, block_size, by_inputs, search
from jaxcca.caption.settings import LEARNED, Settings, with_costs
from jaxcca.data.words import without_spaces
from jaxcca.decode import Annealed, Language, Sentence, Trace, tables
from jaxcca.decode.ngrams import LONGEST_SENTENCE, Words, usual_lengths
from jaxcca.decode.phrases import PhraseTable
from jaxcca.decode.splices import openness
from jaxcca.stats.affine import Affine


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
    _network: Consensus | None = None
    _swapped: Sequence[Words] = ()  # the table has these after `_sentences`; no chain starts from one
    _lengths: Lengths | None = None  # a captioner of an earlier release has none
    _built: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)  # shared by `replace`

    def __post_init__(self) -> None:
        if None in (self.settings.splice_cost, self.settings.shortfall_cost, self.settings.length_cost):
            share = openness(self._table.grams, len(self._sentences))
            object.__setattr__(self, "settings", with_costs(self.settings, share))

    @property
    def n_components(self) -> int:
        """m: that of the settings, or as many as the data had."""
        return min(self.settings.n_components, self._vectors.shape[1])

    @functools.cached_property
    def min_length(self) -> int:
        return self.settings.min_length or min(self._length(0.05), self.settings.max_length or math.inf)  # type: ignore[return-value]

    @functools.cached_property
    def max_length(self) -> int:
        require_count("max_length", self.settings.max_length or 1, most=LONGEST_SENTENCE)
        return self.settings.max_length or self._length(0.999) + 1

    @functools.cached_property
    def _strictness(self) -> float:
        """By default, from the Good-Turing chance that a caption is new."""
        if self.settings.strictness is not None:
            return self.settings.strictness
        once = list(Counter(self._sentences).values()).count(1)
        return max(0.05, -1.1 * math.log((once + 1) / (len(self._sentences) + 1)))

    def _length(self, quantile: float) -> int:
        return int(np.quantile(usual_lengths(self._sentences), quantile, method="nearest"))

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
        if changes.get("consensus") and not self._network:
            raise InputError("this captioner has no network for consensus; train again, with epochs above 0")
        if settings.length_cost and not self._lengths:
            raise InputError("this captioner has not learned the lengths of captions; train again for length_cost")
        return dataclasses.replace(self, settings=settings)

    def decode(self, inputs: Any, *, require: Any = None, seed: int = 0, mesh: Mesh | None = None) -> list[str]:
        """Write captions. Each depends on its input and the seed, and not on the other inputs.

        Args:
            inputs: A list, of the kind that it was trained on.
            require: For each input, a list of words or phrases that its caption must have; or one list for all.
            seed: Fixes the chains' random numbers.
            mesh: Devices that split the inputs.

        Returns:
            A caption for each input.
        """
        return [captions[0] for captions in self.search(inputs, require=require, seed=seed, mesh=mesh).captions]

    def search(
        self,
        inputs: Any,
        *,
        require: Any = None,
        n_best: int = 1,
        trace: bool = False,
        seed: int = 0,
        mesh: Mesh | None = None,
    ) -> Decoded:
        """As `decode`, with the runners-up and the course of the search.

        Args:
            inputs: A list, of the kind that it was trained on.
            require: As in `decode`.
            n_best: How many distinct captions to keep, if the chains met that many.
            trace: Keep each chain's temperature, objective and acceptances.
            seed: Fixes the chains' random numbers.
            mesh: Devices that split the inputs.

        Returns:
            The captions, their objectives and any trace.
        """
        require_count("n_best", n_best, most=1000)
        require_count("chains", self.settings.chains, most=10_000)
        require_count("seed", seed, 0)
        sharding, settings = devices.by_rows(mesh, local=True), self.settings
        shared, rows = self._arguments(inputs, seed, require)
        count, shared = len(rows[1]), devices.replicate(shared, sharding)
        require_memory(18 * trace * count * settings.chains * settings.steps, "this trace", "trace fewer inputs")
        size = block_size(count, settings.chains, sharding)
        kept = 16 * max(size, count) * settings.chains * n_best * (self.max_length + 3)
        require_memory(kept, f"{n_best} captions from each chain", "lower n_best or chains, or decode fewer inputs")
        anneal = compiled(search, "chains", "start", "proposal", "n_best", "trace", use="chains")

        def block(part: tuple[Any, ...]) -> Annealed:
            options = settings.chains, settings.start, settings.proposal, n_best, trace
            return anneal(*shared, *jax.device_put(part, sharding), *options)

        tokens, scores, _, steps = by_inputs(block, size, rows, sharding)
        found = [self._ranked(*own, n_best) for own in zip(tokens, scores, strict=True)]
        at_limit = np.array([len(next(iter(ranked)).split()) == self.max_length for ranked in found])
        if at_limit.any():
            warn(
                f"{at_limit.sum()} caption(s) reached max_length={self.max_length}, first at position "
                f"{at_limit.argmax()}; they are whole, but a longer one may score more: lower eta, or raise max_length"
            )
        captions = [[without_spaces(text.split()) for text in ranked] for ranked in found]
        return Decoded(captions, [list(ranked.values()) for ranked in found], at_limit, steps)

    def retrieve(self, inputs: Any) -> list[str]:
        """Choose among the training captions, with no search.

        Args:
            inputs: A list, of the kind that it was trained on.

        Returns:
            The best one for each input.
        """
        queries = self._queries(self._reader.read(inputs, self.settings))
        best = functools.partial(compiled(best_starts, "count"), self._pool, self._scoring, count=1)
        picks = by_inputs(best, block_size(len(queries.u), 2), queries)
        return self.language.text(np.asarray(self._pool.tokens)[picks[:, 0]])

    def energy(self, inputs: Any) -> Callable[[Sentence], jax.Array]:
        """The energy that `search` minimises when no words are required, for `jaxcca.decode`.

        It has `eta` in it only if `cool_eta` is set.

        Args:
            inputs: A list, of the kind that it was trained on.

        Returns:
            A pytree with a row for each input. Under `vmap`, each row is a function of a `Sentence`.
        """
        return self._scoring.energy(jax.device_put(self._queries(self._reader.read(inputs, self.settings))))

    @property
    def language(self) -> Language:
        """Its words, phrases and language model, for `jaxcca.decode`."""
        settings, vectors = self.settings, self._vectors[:, : self.n_components]
        parts = self._table, vectors, settings.order, self._strictness, len(self._sentences)
        build = functools.partial(tables.build, *parts)
        arrays = self._once("tables", (self.n_components, self._strictness), build)
        return Language(arrays, self._table.grams.words, self.min_length, self.max_length)

    @property
    def _pool(self) -> Pool:
        settings, vectors = self.settings, self._vectors[:, : self.n_components]
        parts = self.language, self._table, len(self._sentences), vectors
        build = functools.partial(Pool.of, *parts, settings.order, self._strictness)
        return self._once("pool", (self.n_components, self._strictness, self.min_length, self.max_length), build)

    @property
    def _scoring(self) -> Scoring:
        settings, network, arrays = self.settings, self._network, self.language._tables
        output = None
        if network and settings.consensus:
            placed = functools.partial(network.by_node, self._table, np.asarray(arrays.phrases), len(arrays.vectors))
            output = self._once("output", (), lambda: jax.device_put(placed()))
        etas = (settings.eta, 0) if settings.cool_eta else (0, settings.eta)
        length_cost = (settings.length_cost or 0) / (2 * self._lengths.spread**2) if self._lengths else 0
        weights = settings.fluency, settings.consensus, settings.splice_cost, settings.shortfall_cost, length_cost
        return Scoring._make([*map(np.float32, (*etas, *weights, settings.word_cost, settings.prior)), output])

    def _arguments(self, inputs: Any, seed: int, require: Any = None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Those of the decoder's program: what all inputs share, and what has a row for each."""
        x = self._reader.read(inputs, self.settings)
        # The stream comes from the input itself, and so is the same wherever that stands in a batch.
        seeds = np.array([[*divmod(seed, 2**32), _fingerprint(x, row)] for row in range(x.shape[0])], np.uint32)
        rows = self._queries(x), seeds, read_required(self.language, require, len(seeds))
        return (self.language, self._scoring, self.settings.temperatures(), self._pool), rows

    def _once(self, name: str, key: tuple, build: Callable[[], Any]) -> Any:
        """Only the latest of each is kept, since they are large."""
        if name not in self._built or self._built[name][0] != key:
            self._built[name] = key, build()
        return self._built[name][1]

    def _queries(self, x: Any) -> Query:
        def each(layer: Affine) -> np.ndarray:
            # A dense product may round a row differently in another batch.
            return layer(x) if sparse.issparse(x) else np.vstack([layer(row[None]) for row in x])

        u = each(self._project._replace(weights=self._project.weights[:, : self.n_components]))
        if sparse.issparse(x):
            u[abs(x).sum(1) == 0] = 0
        u /= np.maximum(np.abs(u).max(1, keepdims=True), 1e-300)
        u = (u / np.maximum(np.linalg.norm(u, axis=1, keepdims=True), 1)).astype(np.float32)
        log_length = each(self._lengths.expected)[:, 0] if self._lengths else np.zeros(len(u))
        log_length = log_length.clip(np.log(self.min_length), np.log(self.max_length)).astype(np.float32)
        if not self._network or not self.settings.consensus:
            return Query(u, log_length, None)
        return Query(u, log_length, each(self._network.hidden).clip(-1e6, 1e6).astype(np.float32))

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


def _fingerprint(x: Any, row: int) -> int:
    if not sparse.issparse(x):
        return zlib.crc32(x[row].astype("<f8").tobytes())
    span = slice(*x.indptr[row : row + 2])
    return zlib.crc32(np.sort(x.indices[span] + 1j * x.data[span].astype(float)).astype("<c16").tobytes())
