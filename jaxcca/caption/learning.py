"""Training: a phrase table, and the projections u of inputs and v of phrases into one space."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError, require_count
from jaxcca._core.types import Matrix
from jaxcca.caption import consensus, lengths
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.inputs import Reader, kind_of
from jaxcca.caption.projections import ridge_cca
from jaxcca.caption.settings import Settings
from jaxcca.data.text import TextFeatures
from jaxcca.decode.ngrams import LONGEST_NGRAM, require_short, tokenize
from jaxcca.decode.phrases import PhraseTable
from jaxcca.linear.diagonal import diagonal_cca
from jaxcca.scenes.symmetry import swap
from jaxcca.stats.affine import Affine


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
    settings = settings or Settings()
    for name in ("max_phrase", "order", "history"):
        require_count(name, getattr(settings, name), 0, LONGEST_NGRAM)
    pairs = [(i, words) for i, group in enumerate(captions) for words in map(tokenize, _group(group, i)) if words]
    if min(len(dict(pairs)), len({words for _, words in pairs})) < 2:
        raise InputError("training needs at least 2 inputs with different captions; check the captions")
    require_short([words for _, words in pairs])
    copies, swapped = swap(inputs, pairs) if settings.symmetric and kind_of(inputs) == "scenes" else ([], [])
    least = settings.min_count * (2 if copies else 1)
    reader, x = Reader.learn([*inputs, *copies] if copies else inputs, settings, least, text or TextFeatures())
    if len(captions) != (size := x.shape[0] - len(copies)):
        raise InputError(f"there are {size} inputs and {len(captions)} sets of captions; give one for each")
    used, owners = np.unique([i for i, _ in pairs] + [size + i for i, _ in swapped], return_inverse=True)
    sentences, real = [words for _, words in pairs + swapped], len(pairs)
    if phrases is None:
        table = PhraseTable.frequent(sentences, settings.max_phrase, least, settings.window)
    else:
        table = PhraseTable.listed(sentences, map(tokenize, _group(phrases, "phrases")), settings.window)
    if not len(table.nodes):
        raise InputError("the captions have no phrase of the table; give more captions or phrases, or lower min_count")

    count = min(settings.n_components, x.shape[1], len(table.nodes))
    if settings.whitening == "diagonal":
        u, strengths, v = diagonal_cca(x[used[owners]], table.indicators(), count)
        project = Affine(np.zeros(len(u)), u)
    else:
        project, strengths, v = _ridge_cca(x[used], owners, table, count, settings.ridge)
    if not (count := int((strengths > max(1e-3 * strengths[0], 1e-6)).sum())):
        raise InputError("the inputs and the captions have nothing in common; check that both vary")
    project = project._replace(weights=np.ascontiguousarray(project.weights[:, :count], np.float32))
    network, vectors = None, np.ascontiguousarray(v[:, :count], np.float32)
    if settings.epochs:
        present = _mean_by(owners) @ table.indicators() > 0
        network = consensus.learn(x[used], present, table, settings.epochs, settings.seed)
    usual = lengths.learn(x[used], owners, np.array([len(words) for words in sentences]), settings.ridge)
    return Captioner(settings, reader, project, sentences[:real], table, vectors, network, sentences[real:], usual)


def _mean_by(owners: np.ndarray) -> Any:
    """Inputs × captions: the matrix that averages each input's captions."""
    return sparse.csr_array((1 / np.bincount(owners)[owners], (owners, np.arange(len(owners)))), dtype=np.float32)


def _group(sentences: Any, owner: int | str) -> list[str]:
    group = list(sentences) if isinstance(sentences, Iterable) and not isinstance(sentences, str) else [sentences]
    if not all(isinstance(sentence, str) for sentence in group):
        raise InputError(f"the captions of input {owner} are not all text; give strings, or [] for none")
    return group


def _ridge_cca(
    x: Matrix, owners: np.ndarray, table: PhraseTable, count: int, ridge: float
) -> tuple[Affine, np.ndarray, np.ndarray]:
    # Whitening the phrases in full would let the rarest decide. The powers were chosen on validation scenes.
    psi = table.indicators()
    scale = (table.grams.length[table.nodes] * psi.sum(0) ** -0.25).astype(np.float32)
    project, strengths, v = ridge_cca(x, sparse.csr_array(_mean_by(owners) @ psi * scale), count, ridge)
    return project, strengths, v * scale[:, None]
