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

References = Sequence[Sequence[str] | str]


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
        captions: One for each input.
        references: The right ones for each input.
        training: The training captions. They add "new", the share that is not among them.
        scenes: The inputs. They add "absent", the share that names an object that its scene lacks.
        meteor: Add "METEOR": NLTK's, with exact and Porter stem matches and no synonyms.

    Returns:
        Those measures by name, with "BLEU", which is sacrebleu's corpus BLEU, and "distinct", a count of different
        captions.
    """
    if isinstance(captions, str) or len(captions) != len(references) or len(scenes or captions) != len(captions):
        counts = f"{len(captions)} captions, {len(references)} sets of references and {len(scenes or ())} scenes"
        raise InputError(f"got {counts}; give a list with one caption for each")
    texts = [_plain(caption) for caption in captions]
    pairs = [(text, wanted) for text, wanted in zip(texts, grouped(references), strict=True) if wanted]
    if not pairs:
        raise InputError("no input has a reference caption, so there is nothing to score against")
    scores = {"BLEU": _bleu(pairs), **({"METEOR": _meteor(pairs)} if meteor else {}), "distinct": len(set(texts))}
    if training is not None:
        seen = set(itertools.chain(*grouped(training)))
        scores["new"] = float(np.mean([text not in seen for text in texts]))
    if scenes is not None:
        scores["absent"] = float(np.mean([bool(absent(t.split(), s)) for t, s in zip(texts, scenes, strict=True)]))
    return scores


def agreement(references: References, *, scenes: Sequence[Scene] | None = None, **options: Any) -> dict[str, float]:
    """How well the references do against each other.

    Args:
        references: Several captions for each input.
        scenes: As in `evaluate`.
        options: Any others of `evaluate`.

    Returns:
        The mean over k of `evaluate`, with each input's k-th reference as its caption.
    """
    groups = grouped(references)
    if not (usable := [i for i, group in enumerate(groups) if len(group) > 1]):
        raise InputError("no input has two references, so they cannot be scored against each other")
    rounds = []
    for k in range(int(np.median([len(groups[i]) for i in usable]))):
        ids = [i for i in usable if len(groups[i]) > k]
        held, others = [groups[i][k] for i in ids], [groups[i][:k] + groups[i][k + 1 :] for i in ids]
        rounds.append(evaluate(held, others, scenes=scenes and [scenes[i] for i in ids], **options))
    return {name: float(np.mean([scores[name] for scores in rounds])) for name in rounds[0]}


@functools.lru_cache(maxsize=2**17)
def _plain(sentence: str) -> str:
    return " ".join(tokenize(sentence))


def grouped(references: References) -> list[list[str]]:
    return [list(filter(None, map(_plain, [group] if isinstance(group, str) else group))) for group in references]


def _bleu(pairs: list[tuple[str, list[str]]]) -> float:
    from sacrebleu.metrics import BLEU  # slow to import, and seldom needed

    # sacrebleu skips None. An empty string would count as a reference, and cancel the brevity penalty.
    streams: Any = list(itertools.zip_longest(*(wanted for _, wanted in pairs)))
    return BLEU(tokenize="none", force=True).corpus_score([text for text, _ in pairs], streams).score


class _NoSynonyms:
    """Stands in for WordNet, which is a download, so that the score is the same on every machine."""

    def synsets(self, word: str) -> list[Any]:
        return []


def _meteor(pairs: list[tuple[str, list[str]]]) -> float:
    score = optional("nltk.translate.meteor_score", "meteor").meteor_score
    stemmer = optional("nltk.stem.porter", "meteor").PorterStemmer()
    stemmer.stem = functools.cache(stemmer.stem)
    options = {"stemmer": stemmer, "wordnet": _NoSynonyms()}
    return 100 * float(np.mean([score([r.split() for r in wanted], t.split(), **options) for t, wanted in pairs]))
