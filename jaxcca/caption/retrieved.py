"""Baselines that copy a training caption, against which to judge the captions that the search writes."""

from collections import Counter
from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.scoring import References, grouped

_NEIGHBOURS = 30  # training inputs whose captions give the keywords
_KEYWORDS = 5
_BLOCK = 256  # queries whose cosines with all the candidates are held at once
_ONLY_COSINE = {"eta": 0.0, "fluency": 0.0, "consensus": 0.0, "shortfall_cost": 0.0, "length_cost": 0.0}


def baselines(
    captioner: Captioner, inputs: Any, train_inputs: Any, train_captions: References, seed: int = 0
) -> dict[str, list[str]]:
    """Return each baseline's caption for each input, from the data that the captioner was trained on.

    "nearest scene" is a random caption of the training input with the most similar features. "keyword" takes
    the five most telling words of the 30 nearest inputs' captions, and finds the caption that is nearest to
    them by tf-idf. "best training caption" is the best by the captioner's cosine alone.

    Args:
        captioner: A trained captioner.
        inputs: The inputs to caption.
        train_inputs: The inputs that it was trained on.
        train_captions: Their captions.
        seed: Fixes the random choices.

    Returns:
        The captions, by the baseline's name.
    """
    groups = grouped(train_captions)
    x = captioner._reader.read(inputs, captioner.settings)
    train_x = captioner._reader.read(train_inputs, captioner.settings)
    captioned = [i for i, group in enumerate(groups) if group]
    if train_x.shape[0] != len(groups) or not captioned:
        raise InputError(
            f"got {train_x.shape[0]} training inputs and {len(groups)} sets of captions; give one for each"
        )
    groups = [groups[i] for i in captioned]
    neighbours = _nearest(x, train_x[captioned], _NEIGHBOURS)
    counts = Counter(caption for group in groups for caption in group)
    commonest_first = [caption for caption, _ in counts.most_common()]
    rng = np.random.default_rng(seed)
    return {
        "commonest caption": [commonest_first[0]] * len(neighbours),
        "nearest scene": [str(rng.choice(groups[i])) for i in neighbours[:, 0]],
        "keyword": _by_keywords(neighbours, groups, commonest_first),
        "best training caption": captioner.replace(**_ONLY_COSINE).retrieve(inputs),
    }


def _by_keywords(neighbours: np.ndarray, groups: list[list[str]], candidates: list[str]) -> list[str]:
    """Return, for each row of `neighbours`, the candidate nearest to the most telling words of those groups."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    tfidf = TfidfVectorizer(token_pattern=r"\S+").fit(candidates)
    words = tfidf.get_feature_names_out()
    weights_by_group = tfidf.transform([" ".join(group) for group in groups])
    usual_weights = np.asarray(weights_by_group.mean(0)).ravel()
    queries = []
    for rows in neighbours:
        local_weights = np.asarray(weights_by_group[rows].mean(0)).ravel()
        keywords = np.argsort(usual_weights / 2 - local_weights)[:_KEYWORDS]
        queries.append(" ".join(words[keywords]))
    best = _nearest(tfidf.transform(queries), tfidf.transform(candidates), 1)[:, 0]
    return [candidates[i] for i in best]


def _nearest(queries: Matrix, candidates: Matrix, count: int) -> Int[np.ndarray, "queries count"]:
    """Return the candidates with the highest cosines, best first. Unlike in `retrieval`, the rows may be sparse."""
    from sklearn.preprocessing import normalize

    queries = sparse.csr_array(queries)
    directions = normalize(sparse.csr_array(candidates)).T.tocsr()
    nearest = []
    for start in range(0, queries.shape[0], _BLOCK):
        products = dense(queries[start : start + _BLOCK] @ directions)
        ranking = np.argsort(-products, axis=1, kind="stable")
        nearest.append(ranking[:, :count].copy())  # a view would keep the whole ranking in memory
    return np.vstack(nearest)
