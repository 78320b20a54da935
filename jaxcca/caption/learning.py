"""Training: a phrase table, and the projections u of inputs and v of phrases into one space."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxcca._core.errors import InputError, require_count
from jaxcca._core.types import Matrix
from jaxcca.caption import consensus, lengths
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.inputs import Reader, kind_of
from jaxcca.caption.projections import ridge_cca
from jaxcca.caption.settings import Settings
from jaxcca.data.text.vocabulary import TextFeatures
from jaxcca.decode.ngrams import LONGEST_NGRAM, Words, require_short, tokenize
from jaxcca.decode.phrases import PhraseTable
from jaxcca.linalg import Affine
from jaxcca.linear.functions import diagonal_cca
from jaxcca.scenes.symmetry import swap

# A component is dropped as rounding error if its singular value is below this share of the first, or below this value.
_RELATIVE_STRENGTH = 1e-3
_LEAST_STRENGTH = 1e-6
# A phrase's column is scaled by its length times this power of its frequency, which was chosen on validation scenes.
# Whitening the phrases in full would let the rarest decide.
_FREQUENCY_POWER = -0.25


def train(
    inputs: Any,
    captions: Sequence[Sequence[str] | str],
    settings: Settings | None = None,
    *,
    phrases: Iterable[str] | None = None,
    text: TextFeatures | None = None,
) -> Captioner:
    """Learn to caption inputs.

    Args:
        inputs: A list of scenes, of sets of feature names or of sentences; or a dense or sparse matrix.
        captions: For each input, a sentence or a list of them. Inputs with none are left out.
        settings: `Settings()` by default. `Settings.published()` is the paper's.
        phrases: Your own phrase table, in place of the n-grams that are common in the captions.
        text: How input sentences become features.

    Returns:
        The captioner.
    """
    if settings is None:
        settings = Settings()
    for name in ("max_phrase", "order", "history"):
        require_count(name, getattr(settings, name), 0, LONGEST_NGRAM)
    pairs = _numbered_captions(captions)

    # A scene with the children swapped is a second example. Each feature and phrase then counts twice.
    swapped_scenes: list[Any] = []
    swapped_pairs: list[tuple[int, Words]] = []
    if settings.symmetric and kind_of(inputs) == "scenes":
        swapped_scenes, swapped_pairs = swap(inputs, pairs)
    min_count = settings.min_count
    if swapped_scenes:
        inputs = [*inputs, *swapped_scenes]
        min_count *= 2
    reader, x = Reader.learn(inputs, settings, min_count, TextFeatures() if text is None else text)
    n_inputs = x.shape[0] - len(swapped_scenes)
    if len(captions) != n_inputs:
        raise InputError(f"there are {n_inputs} inputs and {len(captions)} sets of captions; give one for each")

    # Inputs with no caption are left out. `owners` then has the row of x that each sentence describes.
    rows = [row for row, _ in pairs] + [n_inputs + row for row, _ in swapped_pairs]
    captioned_rows, owners = np.unique(rows, return_inverse=True)
    x = x[captioned_rows]
    real = [words for _, words in pairs]
    swapped = [words for _, words in swapped_pairs]
    sentences = real + swapped

    table = _phrase_table(sentences, phrases, settings, min_count)
    indicators = table.indicators()
    project, vectors = _projections(x, owners, table, indicators, settings)
    network = None
    if settings.epochs:
        is_present = _mean_by_input(owners) @ indicators > 0
        network = consensus.learn(x, is_present, table, settings.epochs, settings.seed)
    caption_lengths = lengths.learn(x, owners, np.array([len(words) for words in sentences]), settings.ridge)
    return Captioner(settings, reader, project, real, table, vectors, network, swapped, caption_lengths)


def _numbered_captions(captions: Sequence[Sequence[str] | str]) -> list[tuple[int, Words]]:
    """Return the number of its input and its words, for each caption that has any."""
    pairs = []
    for number, group in enumerate(captions):
        pairs += [(number, words) for words in map(tokenize, _as_strings(group, number)) if words]
    numbers = {number for number, _ in pairs}
    sentences = [words for _, words in pairs]
    if len(numbers) < 2 or len(set(sentences)) < 2:
        raise InputError("training needs at least 2 inputs with different captions; check the captions")
    require_short(sentences)
    return pairs


def _as_strings(sentences: Any, owner: int | str) -> list[str]:
    """Return one sentence, or any collection of them, as a list. An error names their `owner`."""
    is_collection = isinstance(sentences, Iterable) and not isinstance(sentences, str)
    group = list(sentences) if is_collection else [sentences]
    if not all(isinstance(sentence, str) for sentence in group):
        raise InputError(f"the captions of input {owner} are not all text; give strings, or [] for none")
    return group


def _phrase_table(
    sentences: list[Words], phrases: Iterable[str] | None, settings: Settings, min_count: int
) -> PhraseTable:
    """Return the table of the user's phrases, or of the common n-grams if the user gave none."""
    if phrases is None:
        table = PhraseTable.frequent(sentences, settings.max_phrase, min_count, settings.window)
    else:
        table = PhraseTable.listed(sentences, map(tokenize, _as_strings(phrases, "phrases")), settings.window)
    if not len(table.nodes):
        raise InputError("the captions have no phrase of the table; give more captions or phrases, or lower min_count")
    return table


def _projections(
    x: Matrix, owners: Int[np.ndarray, " captions"], table: PhraseTable, indicators: Matrix, settings: Settings
) -> tuple[Affine, np.ndarray]:
    """Return the map u of the inputs, and v as phrases × components. `indicators` is captions × phrases."""
    count = min(settings.n_components, x.shape[1], len(table.nodes))
    if settings.whitening == "diagonal":
        u, strengths, v = diagonal_cca(x[owners], indicators, count)
        project = Affine(np.zeros(len(u)), u)
    else:
        scale = (table.grams.length[table.nodes] * indicators.sum(0) ** _FREQUENCY_POWER).astype(np.float32)
        y = sparse.csr_array(_mean_by_input(owners) @ indicators * scale)
        project, strengths, v = ridge_cca(x, y, count, settings.ridge)
        v = v * scale[:, None]
    rank = int((strengths > max(_RELATIVE_STRENGTH * strengths[0], _LEAST_STRENGTH)).sum())
    if not rank:
        raise InputError("the inputs and the captions have nothing in common; check that both vary")
    project = project._replace(weights=np.ascontiguousarray(project.weights[:, :rank], np.float32))
    return project, np.ascontiguousarray(v[:, :rank], np.float32)


def _mean_by_input(owners: Int[np.ndarray, " captions"]) -> sparse.csr_array:
    """Return inputs × captions: the matrix that averages the captions of each input."""
    shares = 1 / np.bincount(owners)[owners]
    return sparse.csr_array((shares, (owners, np.arange(len(owners)))), dtype=np.float32)
