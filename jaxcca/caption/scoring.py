"""Scores for captions. All text is first put in lower case, without punctuation."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, optional
from jaxcca.decode.ngrams import tokenize
from jaxcca.scenes.clipart import Scene
from jaxcca.scenes.mentions import absent

References = Sequence[Sequence[str] | str]  # one caption, or several, for each input

_CACHED_SENTENCES = 2**17  # enough for a corpus, whose references `tune` scores against again and again


def evaluate(
    captions: Sequence[str],
    references: References,
    *,
    training: References | None = None,
    scenes: Sequence[Scene] | None = None,
    meteor: bool = False,
) -> dict[str, float]:
    """Measure captions. Inputs with no reference are left out of BLEU and METEOR.

    Args:
        captions: One caption for each input.
        references: The right captions for each input.
        training: The training captions. They add "new", the share that is not among them.
        scenes: The inputs. They add "absent", the share that names an object that its scene lacks.
        meteor: Add "METEOR": NLTK's, with exact and Porter stem matches and no synonyms.

    Returns:
        Those measures by name, with "BLEU", which is sacrebleu's corpus BLEU, and "distinct", a count of different
        captions.
    """
    n_scenes = len(scenes) if scenes else 0
    if isinstance(captions, str) or len(captions) != len(references) or n_scenes not in (0, len(captions)):
        counts = f"{len(captions)} captions, {len(references)} sets of references and {n_scenes} scenes"
        raise InputError(f"got {counts}; give a list with one caption for each")
    texts = [_normalized(caption) for caption in captions]
    pairs = [(text, group) for text, group in zip(texts, grouped(references), strict=True) if group]
    if not pairs:
        raise InputError("no input has a reference caption, so there is nothing to score against")
    scores = {"BLEU": _bleu(pairs)}
    if meteor:
        scores["METEOR"] = _meteor(pairs)
    scores["distinct"] = len(set(texts))
    if training is not None:
        seen = {text for group in grouped(training) for text in group}
        scores["new"] = float(np.mean([text not in seen for text in texts]))
    if scenes is not None:
        names_absent = [bool(absent(text.split(), scene)) for text, scene in zip(texts, scenes, strict=True)]
        scores["absent"] = float(np.mean(names_absent))
    return scores


def agreement(references: References, *, scenes: Sequence[Scene] | None = None, **options: Any) -> dict[str, float]:
    """Measure how well the references do against each other.

    Args:
        references: Several captions for each input.
        scenes: As in `evaluate`.
        options: Any others of `evaluate`.

    Returns:
        The mean over k of `evaluate`, with each input's k-th reference as its caption.
    """
    groups = grouped(references)
    usable = [i for i, group in enumerate(groups) if len(group) > 1]
    if not usable:
        raise InputError("no input has two references, so they cannot be scored against each other")
    n_rounds = int(np.median([len(groups[i]) for i in usable]))
    rounds = []
    for k in range(n_rounds):
        chosen = [i for i in usable if len(groups[i]) > k]
        captions = [groups[i][k] for i in chosen]
        others = [groups[i][:k] + groups[i][k + 1 :] for i in chosen]
        chosen_scenes = [scenes[i] for i in chosen] if scenes else scenes
        rounds.append(evaluate(captions, others, scenes=chosen_scenes, **options))
    return {name: float(np.mean([scores[name] for scores in rounds])) for name in rounds[0]}


@functools.lru_cache(maxsize=_CACHED_SENTENCES)
def _normalized(sentence: str) -> str:
    return " ".join(tokenize(sentence))


def grouped(references: References) -> list[list[str]]:
    """Return a list of captions for each input, in lower case and without punctuation. Empty ones are left out."""
    groups = []
    for group in references:
        sentences = [group] if isinstance(group, str) else group
        groups.append([text for text in map(_normalized, sentences) if text])
    return groups


def _bleu(pairs: list[tuple[str, list[str]]]) -> float:
    """Return the corpus BLEU of pairs of a caption and its references."""
    from sacrebleu.metrics import BLEU  # slow to import, and seldom needed

    # sacrebleu skips None. An empty string would count as a reference, and cancel the brevity penalty.
    streams: Any = list(itertools.zip_longest(*(group for _, group in pairs)))
    return BLEU(tokenize="none", force=True).corpus_score([text for text, _ in pairs], streams).score


class _NoSynonyms:
    """A stand-in for WordNet, which is a download, so that the score is the same on every machine."""

    def synsets(self, word: str) -> list[Any]:
        return []


def _meteor(pairs: list[tuple[str, list[str]]]) -> float:
    """Return the mean METEOR, from 0 to 100, of pairs of a caption and its references."""
    meteor_score = optional("nltk.translate.meteor_score", "meteor").meteor_score
    stemmer = optional("nltk.stem.porter", "meteor").PorterStemmer()
    stemmer.stem = functools.cache(stemmer.stem)
    scores = []
    for text, group in pairs:
        references = [reference.split() for reference in group]
        scores.append(meteor_score(references, text.split(), stemmer=stemmer, wordnet=_NoSynonyms()))
    return 100 * float(np.mean(scores))
