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
from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.memory import require_memory
from jaxcca._core.platforms import compiled
from jaxcca._core.types import Matrix
from jaxcca.caption.consensus import Consensus
from jaxcca.caption.energy import Query, Weights
from jaxcca.caption.inputs import Reader
from jaxcca.caption.lengths import Lengths
from jaxcca.caption.required import read_required
from jaxcca.caption.search import Pool, best_starts, block_size, by_inputs, search
from jaxcca.caption.settings import LEARNED, Settings, with_costs
from jaxcca.data.text.words import without_spaces
from jaxcca.decode import Annealed, Language, Sentence, Trace, tables
from jaxcca.decode.ngrams import EXTRA_TOKENS, LONGEST_SENTENCE, Words, usual_lengths
from jaxcca.decode.phrases import PhraseTable
from jaxcca.decode.splices import openness
from jaxcca.linalg import Affine

# By default, a caption's length lies between these quantiles of the training captions' lengths, or one word above.
_SHORTEST_QUANTILE = 0.05
_LONGEST_QUANTILE = 0.999
# The default strictness is this multiple of −log of the chance that a caption is new, and at least this much.
_STRICTNESS_FACTOR = 1.1
_LEAST_STRICTNESS = 0.05
# Requests past these are surely mistakes, and would take long to compile.
_MOST_CAPTIONS = 1000
_MOST_CHAINS = 10_000
# The memory that a search needs, with its copies: for each traced proposal, and for each token of a kept caption.
_TRACE_BYTES = 18
_TOKEN_BYTES = 16
_LARGEST_HIDDEN = 1e6  # the network's first layer is clipped to this, so that an extreme input stays finite in float32
_TINY = 1e-300  # keeps a row of zeros from being divided by zero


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
    """A trained captioner, as `train` and `load` return it.

    Attributes:
        settings: The settings that it learned with, and searches with.
    """

    settings: Settings
    _reader: Reader
    _project: Affine  # u, from an input's row to the shared space
    _sentences: list[Words]  # the training captions
    _table: PhraseTable
    _vectors: np.ndarray  # v, as phrases × components
    _network: Consensus | None = None
    _swapped: Sequence[Words] = ()  # the captions of swapped scenes; the table has them, but no chain starts from one
    _lengths: Lengths | None = None  # a captioner of an earlier release has none
    _built: dict[str, tuple[Any, Any]] = dataclasses.field(
        default_factory=dict
    )  # `_cached` fills it; `replace` shares it

    def __post_init__(self) -> None:
        if None in (self.settings.splice_cost, self.settings.shortfall_cost, self.settings.length_cost):
            share = openness(self._table.grams, len(self._sentences))
            object.__setattr__(self, "settings", with_costs(self.settings, share))

    @property
    def n_components(self) -> int:
        """The paper's m: that of the settings, or as many components as the data had."""
        return min(self.settings.n_components, self._vectors.shape[1])

    @functools.cached_property
    def min_length(self) -> int:
        """The fewest words in a caption."""
        if self.settings.min_length is not None:
            return self.settings.min_length
        shortest = self._length_at(_SHORTEST_QUANTILE)
        if self.settings.max_length is not None:
            return min(shortest, self.settings.max_length)
        return shortest

    @functools.cached_property
    def max_length(self) -> int:
        """The most words in a caption."""
        if self.settings.max_length is None:
            return self._length_at(_LONGEST_QUANTILE) + 1
        require_count("max_length", self.settings.max_length, most=LONGEST_SENTENCE)
        return self.settings.max_length

    def _length_at(self, quantile: float) -> int:
        return int(np.quantile(usual_lengths(self._sentences), quantile, method="nearest"))

    @functools.cached_property
    def _strictness(self) -> float:
        """The strictness of the settings, or by default one from the Good-Turing chance that a caption is new."""
        if self.settings.strictness is not None:
            return self.settings.strictness
        seen_once = list(Counter(self._sentences).values()).count(1)
        chance_of_new = (seen_once + 1) / (len(self._sentences) + 1)
        return max(_LEAST_STRICTNESS, -_STRICTNESS_FACTOR * math.log(chance_of_new))

    @property
    def phrases(self) -> list[str]:
        """The phrases of the phrase table."""
        return self._table.texts()

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the inputs' features, if they have names."""
        return self._reader.schema.columns

    @property
    def training_captions(self) -> list[str]:
        """The training captions, in lower case and without punctuation."""
        return [" ".join(words) for words in self._sentences]

    def replace(self, **changes: Any) -> "Captioner":
        """Change the search, without training again.

        Args:
            changes: Settings for the search, or a smaller `n_components`.

        Returns:
            A new captioner.
        """
        changeable = [field.name for field in dataclasses.fields(Settings) if field.name not in LEARNED]
        for name in changes:
            if name not in changeable:
                raise InputError(f"{name} cannot change after training; train again, or change one of {changeable}")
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
        """Write captions as `decode` does, and also return the runners-up and the course of the search.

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
        settings = self.settings
        require_count("n_best", n_best, most=_MOST_CAPTIONS)
        require_count("chains", settings.chains, most=_MOST_CHAINS)
        require_count("seed", seed, 0)
        sharding = devices.by_rows(mesh, local=True)
        shared, by_input = self._arguments(inputs, seed, require)
        shared = devices.replicate(shared, sharding)
        n_inputs = len(by_input[0].u)
        size = block_size(n_inputs, settings.chains, sharding)
        if trace:
            n_proposals = n_inputs * settings.chains * settings.steps
            require_memory(_TRACE_BYTES * n_proposals, "this trace", "trace fewer inputs")
        n_tokens = max(size, n_inputs) * settings.chains * n_best * (self.max_length + EXTRA_TOKENS)
        advice = "lower n_best or chains, or decode fewer inputs"
        require_memory(_TOKEN_BYTES * n_tokens, f"{n_best} captions from each chain", advice)

        program = compiled(search, "chains", "start", "proposal", "n_best", "trace", use="chains")
        options = settings.chains, settings.start, settings.proposal, n_best, trace

        def search_block(block: tuple[Any, ...]) -> Annealed:
            return program(*shared, *jax.device_put(block, sharding), *options)

        return self._decoded(by_inputs(search_block, size, by_input, sharding), n_best)

    def _decoded(self, annealed: Annealed, n_best: int) -> Decoded:
        """Return the best captions of each input's chains as text, and warn of any that reached `max_length`."""
        by_input = zip(annealed.tokens, annealed.scores, strict=True)
        rankings = [self._ranking(tokens, scores, n_best) for tokens, scores in by_input]
        best_texts = [next(iter(ranking)) for ranking in rankings]
        at_limit = np.array([len(text.split()) == self.max_length for text in best_texts])
        if at_limit.any():
            warn(
                f"{at_limit.sum()} caption(s) reached max_length={self.max_length}, first at position "
                f"{at_limit.argmax()}; they are whole, but a longer one may score more: lower eta, or raise max_length"
            )
        captions = [[without_spaces(text.split()) for text in ranking] for ranking in rankings]
        scores = [list(ranking.values()) for ranking in rankings]
        return Decoded(captions, scores, at_limit, annealed.trace)

    def _ranking(self, tokens: np.ndarray, scores: np.ndarray, n_best: int) -> dict[str, float]:
        """Return the best distinct sentences that one input's chains kept, best first, with their scores."""
        tokens = tokens.reshape(scores.size, -1)
        scores = scores.ravel()
        ranking: dict[str, float] = {}
        for i in np.argsort(-scores, kind="stable"):
            if len(ranking) == n_best or scores[i] == -np.inf:
                break
            ranking.setdefault(self._table.grams.text(tokens[i]), float(scores[i]))
        return ranking

    def retrieve(self, inputs: Any) -> list[str]:
        """Choose among the training captions, with no search.

        Args:
            inputs: A list, of the kind that it was trained on.

        Returns:
            The best one for each input.
        """
        queries = self._queries(self._reader.read(inputs, self.settings))
        best = functools.partial(compiled(best_starts, "count"), self._pool, self._weights, count=1)
        picks = by_inputs(best, block_size(len(queries.u), chains=2), queries)
        return self.language.text(np.asarray(self._pool.tokens)[picks[:, 0]])

    def energy(self, inputs: Any) -> Callable[[Sentence], jax.Array]:
        """Return the energy that `search` minimises when no words are required, for `jaxcca.decode`.

        It has `eta` in it only if `cool_eta` is set.

        Args:
            inputs: A list, of the kind that it was trained on.

        Returns:
            A pytree with a row for each input. Under `vmap`, each row is a function of a `Sentence`.
        """
        queries = self._queries(self._reader.read(inputs, self.settings))
        return self._weights.energy(jax.device_put(queries))

    @property
    def language(self) -> Language:
        """The captioner's words, phrases and language model, for `jaxcca.decode`."""

        def build() -> tables.Tables:
            vectors = self._vectors[:, : self.n_components]
            return tables.build(self._table, vectors, self.settings.order, self._strictness, len(self._sentences))

        lookups = self._cached("tables", (self.n_components, self._strictness), build)
        return Language(lookups, self._table.grams.words, self.min_length, self.max_length)

    @property
    def _pool(self) -> Pool:
        """The training captions that chains start from."""

        def build() -> Pool:
            vectors = self._vectors[:, : self.n_components]
            n_real = len(self._sentences)
            return Pool.of(self.language, self._table, n_real, vectors, self.settings.order, self._strictness)

        return self._cached("pool", (self.n_components, self._strictness, self.min_length, self.max_length), build)

    @property
    def _weights(self) -> Weights:
        """The weights of the search's objective. They are arguments of its program, so a change compiles nothing."""
        settings = self.settings
        length_cost = 0.0
        if self._lengths and settings.length_cost:
            length_cost = settings.length_cost / (2 * self._lengths.spread**2)
        numbers: dict[str, Any] = {
            "eta": settings.eta if settings.cool_eta else 0.0,
            "uncooled_eta": 0.0 if settings.cool_eta else settings.eta,
            "fluency": settings.fluency,
            "consensus": settings.consensus,
            "splice_cost": settings.splice_cost,
            "shortfall_cost": settings.shortfall_cost,
            "length_cost": length_cost,
            "word_cost": settings.word_cost,
            "prior": settings.prior,
        }
        output = None
        network = self._network
        if network and settings.consensus:
            lookups = self.language._tables
            layout = self._table, np.asarray(lookups.phrases), len(lookups.vectors)
            output = self._cached("output", (), lambda: jax.device_put(network.by_node(*layout)))
        return Weights(**jax.tree.map(np.float32, numbers), output=output)

    def _cached(self, name: str, key: tuple[Any, ...], build: Callable[[], Any]) -> Any:
        """Return what `build` gave for this name and key. Only the latest of each name is kept, since each is large."""
        if name not in self._built or self._built[name][0] != key:
            self._built[name] = key, build()
        return self._built[name][1]

    def _arguments(self, inputs: Any, seed: int, require: Any = None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the arrays that `search` takes: those that all inputs share, and those with a row for each."""
        x = self._reader.read(inputs, self.settings)
        # The random stream comes from the input itself, and so is the same wherever that stands in a batch.
        seed_words = divmod(seed, 2**32)
        seeds = np.array([[*seed_words, _checksum(x, row)] for row in range(x.shape[0])], np.uint32)
        by_input = self._queries(x), seeds, read_required(self.language, require, len(seeds))
        shared = self.language, self._weights, self.settings.temperatures(), self._pool
        return shared, by_input

    def _queries(self, x: Matrix) -> Query:
        """Return what the energy needs to know of these rows."""
        u = _row_by_row(self._project._replace(weights=self._project.weights[:, : self.n_components]), x)
        if sparse.issparse(x):
            u[abs(x).sum(1) == 0] = 0
        u /= np.maximum(np.abs(u).max(1, keepdims=True), _TINY)  # first, so that no square overflows
        u /= np.maximum(np.linalg.norm(u, axis=1, keepdims=True), 1)

        log_length = np.zeros(len(u))
        if self._lengths:
            log_length = _row_by_row(self._lengths.expected, x)[:, 0]
        log_length = log_length.clip(np.log(self.min_length), np.log(self.max_length))

        hidden = None
        if self._network and self.settings.consensus:
            hidden = _row_by_row(self._network.hidden, x).clip(-_LARGEST_HIDDEN, _LARGEST_HIDDEN).astype(np.float32)
        return Query(u.astype(np.float32), log_length.astype(np.float32), hidden)

    def __repr__(self) -> str:
        sizes = f"{len(self._project.weights):,} features, {len(self._vectors):,} phrases"
        return f"Captioner({sizes}, {self.n_components} components, from {len(self._sentences):,} captions)"


def _row_by_row(layer: Affine, x: Matrix) -> np.ndarray:
    """Apply a layer so that a row's result does not depend on its batch, as that of one dense product may."""
    if sparse.issparse(x):
        return layer(x)
    return np.vstack([layer(row[None]) for row in x])


def _checksum(x: Matrix, row: int) -> int:
    """Return 32 bits that depend only on the values in one row, and are the same on every machine."""
    if not sparse.issparse(x):
        return zlib.crc32(x[row].astype("<f8").tobytes())
    entries = slice(x.indptr[row], x.indptr[row + 1])
    columns_and_values = x.indices[entries] + 1j * x.data[entries].astype(float)  # one number each, to sort them
    return zlib.crc32(np.sort(columns_and_values).astype("<c16").tobytes())
