"""Scoring word vectors by how well their cosines agree with people's ratings of similarity.

The ratings are SimLex-999 (Hill, Reichart and Korhonen 2015) and its translations (Leviant and Reichart 2015). A pair
is covered if both of its words have vectors.
"""

import csv
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.types import RowNumbers, StrPath
from jaxcca.data.files.lines import read_lines
from jaxcca.stats.covariances import column_correlations
from jaxcca.words.vectors import Vectors

_PARTS = {"A": "adjectives", "N": "nouns", "V": "verbs"}
_HEADING = r"(?i)word|score|rating|simlex"
_ORDER = ["adjectives"] * 111 + ["nouns"] * 666 + ["verbs"] * 222  # the translations keep the original's rows

_LEAST_DRAWS = 20  # with fewer, a 95% interval has no draw outside it
_LEAST_FOR_SCORE = 3  # pairs. Any two correlate perfectly
_LEAST_FOR_INTERVAL = 10  # pairs, so that each half has a few to resample


class SimLex(NamedTuple):
    """People's ratings of word similarity.

    Attributes:
        pairs: The pairs of words that were rated.
        ratings: One for each pair.
        parts: Each pair's part of speech, if that is known.
    """

    pairs: list[tuple[str, str]]
    ratings: np.ndarray
    parts: list[str] | None = None

    def words(self) -> list[str]:
        """List the vocabulary.

        Returns:
            Each word of the pairs, once.
        """
        return list(dict.fromkeys(word for pair in self.pairs for word in pair))


def read_simlex(path: StrPath, encoding: str | None = None) -> SimLex:
    """Read SimLex-999 or a translation of it.

    Args:
        path: Two words and a rating on each line, after any heading. The original's POS column is understood too.
        encoding: For a file that is not Unicode, such as "cp1251".

    Returns:
        The pairs and their ratings.
    """
    lines = [(number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip(" \t,;")]
    last_line = lines[-1][1] if lines else ""
    separator = next((mark for mark in "\t;," if mark in last_line), " ")
    pairs: list[tuple[str, str]] = []
    ratings = []
    parts = []
    for number, line in lines:
        cells = next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True))
        cells = [cell.strip() for cell in cells]
        part = _PARTS[cells.pop(2)] if len(cells) > 3 and cells[2] in _PARTS else None
        has_three_cells = len(cells) > 2 and all(cells[:2])
        rating = _as_number(cells[2]) if has_three_cells else math.nan
        if math.isfinite(rating):
            pairs.append((cells[0], cells[1]))
            ratings.append(rating)
            if part:
                parts.append(part)
        elif pairs or (has_three_cells and not re.search(_HEADING, line)):  # a title or a heading may come first
            raise InputError(f"{path}, line {number}: found {line[:60]!r}; write two words and a rating")
    if not pairs:
        raise InputError(f"{path} has no pairs; check the path")
    if len(parts) == len(pairs):
        return SimLex(pairs, np.array(ratings), parts)
    return SimLex(pairs, np.array(ratings), _ORDER if len(pairs) == len(_ORDER) else None)


def _as_number(cell: str) -> float:
    """Return the number in a cell, which may have a decimal comma; or NaN if it holds none."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def similarity(vectors: Vectors, simlex: SimLex) -> dict[str, float]:
    """Measure how well cosines agree with people. A pair with an unknown word is left out.

    Args:
        vectors: The words' vectors.
        simlex: The ratings.

    Returns:
        Spearman's correlation for each part of speech and for "all"; and "coverage", the share of the pairs that count.
    """
    cosines = _cosines(vectors, simlex)
    scores = {part: _spearman(cosines, simlex, rows, part) for part, rows in _rows_by_part(simlex).items()}
    return scores | {"coverage": float(np.isfinite(cosines).mean())}


def two_fold(candidates: Sequence[Vectors], simlex: SimLex, seed: int = 0) -> dict[str, float]:
    """Measure `similarity` after tuning: choose a candidate on half of the pairs and score it on the rest, both ways.

    Each part of speech is halved and tuned apart. Only pairs that every candidate covers count.

    Args:
        candidates: Vectors to choose among.
        simlex: The ratings.
        seed: Fixes the halves.

    Returns:
        As `similarity`, averaged over the two ways.
    """
    all_cosines = _cosines_of_each(candidates, simlex)
    is_covered = np.isfinite(all_cosines).all(0)
    scores = {}
    for part, rows in _rows_by_part(simlex).items():
        shuffled = np.random.default_rng(seed).permutation(rows[is_covered[rows]])
        by_half = []
        for half in np.array_split(shuffled, 2):
            by_half.append(np.array([_spearman(cosines, simlex, half, part) for cosines in all_cosines]))
        scores[part] = _cross_tuned(*by_half)
    return scores | {"coverage": float(is_covered.mean())}


def gain(
    candidates: Sequence[Vectors], baseline: Vectors, simlex: SimLex, *, draws: int = 1000, seed: int = 0
) -> dict[str, tuple[float, float, float]]:
    """Estimate how far `two_fold` of the candidates is above that of a baseline, such as the input vectors.

    Each draw halves the pairs afresh. For the interval, it also resamples each half before it tunes.

    Args:
        candidates: Vectors to choose among.
        baseline: The vectors to beat.
        simlex: The ratings.
        draws: The number of the bootstrap's draws.
        seed: Fixes the draws.

    Returns:
        For each part of speech and for "all": the mean gain over the halvings, and the ends of a 95% interval.
    """
    require_count("draws", draws, _LEAST_DRAWS)
    # A row for each candidate, and a last one for the baseline.
    cosines = np.vstack([_cosines_of_each(candidates, simlex), _cosines(baseline, simlex)])
    is_covered = np.isfinite(cosines).all(0) & np.isfinite(simlex.ratings)
    cosines_and_ratings = np.vstack([cosines, simlex.ratings])
    rng = np.random.default_rng(seed)

    def gains_on(rows: RowNumbers) -> Float[np.ndarray, " candidates"]:
        ranks = scipy.stats.rankdata(cosines_and_ratings[:, rows], axis=1).T
        cosine_ranks = ranks[:, :-1]
        rating_ranks = np.broadcast_to(ranks[:, -1:], cosine_ranks.shape)
        scores = np.asarray(column_correlations(cosine_ranks, rating_ranks))
        return scores[:-1] - scores[-1]

    def tuned_gain(halves: Sequence[RowNumbers]) -> float:
        return _cross_tuned(*map(gains_on, halves))

    results = {}
    for part, all_rows in _rows_by_part(simlex).items():
        rows = all_rows[is_covered[all_rows]]
        if len(rows) < _LEAST_FOR_INTERVAL:
            raise InputError(
                f"only {len(rows)} pairs of {part!r} are covered, and an interval needs {_LEAST_FOR_INTERVAL}; "
                "give more words"
            )
        halvings = [np.array_split(rng.permutation(rows), 2) for _ in range(draws)]
        resampled = ([rng.choice(half, len(half)) for half in halves] for halves in halvings)
        low, high = np.quantile(list(map(tuned_gain, resampled)), [0.025, 0.975])
        mean = np.mean(list(map(tuned_gain, halvings)))
        results[part] = (float(mean), float(low), float(high))
    return results


def _cross_tuned(first: Float[np.ndarray, " candidates"], second: Float[np.ndarray, " candidates"]) -> float:
    """Given each candidate's score on two halves, return the mean score on each half of the other half's best."""
    return float((first[second.argmax()] + second[first.argmax()]) / 2)


def _rows_by_part(simlex: SimLex) -> dict[str, RowNumbers]:
    """Return the numbers of the pairs of each part of speech, and of "all"."""
    parts = simlex.parts or []
    rows = {part: np.flatnonzero(np.array(parts) == part) for part in dict.fromkeys(parts)}
    return rows | {"all": np.arange(len(simlex.pairs))}


def _cosines_of_each(candidates: Sequence[Vectors], simlex: SimLex) -> Float[np.ndarray, "candidates pairs"]:
    if not candidates:
        raise InputError("there are no candidates; give the vectors of each setting")
    return np.array([_cosines(vectors, simlex) for vectors in candidates])


def _cosines(vectors: Vectors, simlex: SimLex) -> Float[np.ndarray, " pairs"]:
    """Return the cosine of each pair's vectors. It is NaN if the pair is not covered, and 0 if a vector is zero."""
    covered = [row for row, pair in enumerate(simlex.pairs) if all(word in vectors for word in pair)]
    if not covered:
        raise InputError("no pair has vectors for both its words; check that the languages match")
    first = vectors[[simlex.pairs[row][0] for row in covered]].astype(np.float64)
    second = vectors[[simlex.pairs[row][1] for row in covered]].astype(np.float64)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines = np.full(len(simlex.pairs), np.nan)
    cosines[covered] = (first * second).sum(1) / np.maximum(norms, np.finfo(float).tiny)
    return cosines


def _spearman(cosines: Float[np.ndarray, " pairs"], simlex: SimLex, rows: RowNumbers, part: str) -> float:
    """Return the rank correlation of cosines and ratings over those of these pairs that are covered."""
    rows = rows[np.isfinite(cosines[rows])]
    if len(rows) < _LEAST_FOR_SCORE or not np.ptp(cosines[rows]) or not np.ptp(simlex.ratings[rows]):
        warn(f"too few different pairs are covered to score {part!r}, so its score is NaN")
        return math.nan
    return float(scipy.stats.spearmanr(cosines[rows], simlex.ratings[rows]).statistic)
