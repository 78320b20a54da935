"""Baselines that copy a training caption."""

from collections import Counter
from typing import Any

import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.scoring import References, grouped
from jaxcca.stats.affine import dense

_NEIGHBOURS, _KEYWORDS = 30, 5
_OTHER_TERMS = ("eta", "fluency", "consensus", "shortfall_cost", "length_cost")


def baselines(
    captioner: Captioner, inputs: Any, train_inputs: Any, train_captions: References, seed: int = 0
) -> dict[str, list[str]]:
    """Each baseline's caption for each input, from the data that the captioner was trained on.

    "nearest scene" is a random caption of the training input with the most similar features. "keyword" takes
    the five most telling words of the 30 nearest inputs' captions, and finds the caption that is nearest to
    them by tf-idf. "best training caption" is the best by the captioner's cosine alone.

    Args:
        captioner: A trained one.
        inputs: Those to caption.
        train_inputs: Those that it was trained on.
        train_captions: Their captions.
        seed: Fixes the random choices.

    Returns:
        The captions, by the baseline's name.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    groups = grouped(train_captions)
    x, seen = (captioner._reader.read(rows, captioner.settings) for rows in (inputs, train_inputs))
    if seen.shape[0] != len(groups) or not (used := [i for i, group in enumerate(groups) if group]):
        raise InputError(f"got {seen.shape[0]} training inputs and {len(groups)} sets of captions; give one for each")
    groups, rng = [groups[i] for i in used], np.random.default_rng(seed)
    nearest = _nearest(x, seen[used], _NEIGHBOURS)
    counts = Counter(caption for group in groups for caption in group)
    pool = [caption for caption, _ in counts.most_common()]

    tfidf = TfidfVectorizer(token_pattern=r"\S+").fit(pool)
    by_input = tfidf.transform([" ".join(group) for group in groups])
    usual, queries = np.asarray(by_input.mean(0)).ravel(), []
    for neighbours in nearest:
        telling = np.asarray(by_input[neighbours].mean(0)).ravel() - usual / 2
        queries.append(np.argsort(-telling)[:_KEYWORDS])
    keywords = tfidf.transform(map(" ".join, tfidf.get_feature_names_out()[np.array(queries)]))
    return {
        "commonest caption": [pool[0]] * len(nearest),
        "nearest scene": [str(rng.choice(groups[i])) for i in nearest[:, 0]],
        "keyword": [pool[i] for i in _nearest(keywords, tfidf.transform(pool), 1)[:, 0]],
        "best training caption": captioner.replace(**dict.fromkeys(_OTHER_TERMS, 0.0)).retrieve(inputs),
    }


def _nearest(queries: Any, candidates: Any, count: int) -> np.ndarray:
    """By cosine, best first."""
    from sklearn.preprocessing import normalize

    queries, candidates = sparse.csr_array(queries), normalize(sparse.csr_array(candidates)).T.tocsr()
    blocks = (-dense(queries[start : start + 256] @ candidates) for start in range(0, queries.shape[0], 256))
    return np.vstack([np.argsort(block, axis=1, kind="stable")[:, :count].copy() for block in blocks])
