"""SimLex-999 (Hill, Reichart and Korhonen 2015) and its translations (Leviant and Reichart 2015)."""

import csv
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import read_lines
from jaxcca.stats.sums import correlation
from jaxcca.words.vectors import Vectors

_PARTS = {"A": "adjectives", "N": "nouns", "V": "verbs"}
_HEADING = r"(?i)word|score|rating|simlex"
_ORDER = ["adjectives"] * 111 + ["nouns"] * 666 + ["verbs"] * 222  # the translations keep the original's rows


class SimLex(NamedTuple):
    """People's ratings of word similarity.

    Attributes:
        pairs: Of words.
        ratings: One for each pair.
        parts: Each pair's part of speech, if that is known.
    """

    pairs: list[tuple[str, str]]
    ratings: np.ndarray
    parts: list[str] | None = None

    def words(self) -> list[str]:
        """The vocabulary.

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
    separator = next((mark for mark in "\t;," if lines and mark in lines[-1][1]), " ")
    pairs, ratings, parts = [], [], []
    for number, line in lines:
        cells = [cell.strip() for cell in next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True))]
        part = _PARTS.get(cells.pop(2)) if len(cells) > 3 and cells[2] in _PARTS else None
        try:
            rating = float(cells[2].replace(",", "."))
        except (IndexError, ValueError):
            rating = math.nan
        if math.isfinite(rating) and all(cells[:2]):
            pairs.append((cells[0], cells[1]))
            ratings.append(rating)
            parts.append(part)
        elif pairs or (len(cells) > 2 and all(cells[:2]) and not re.search(_HEADING, line)):
            raise InputError(f"{path}, line {number}: found {line[:60]!r}; write two words and a rating")
    if not pairs:
        raise InputError(f"{path} has no pairs; check the path")
    known = [part for part in parts if part]
    return SimLex(
        pairs, np.array(ratings), known if len(known) == len(pairs) else _ORDER if len(pairs) == 999 else None
    )


def similarity(vectors: Vectors, simlex: SimLex) -> dict[str, float]:
    """How well cosines agree with people. A pair with an unknown word is left out.

    Args:
        vectors: The words' vectors.
        simlex: The ratings.

    Returns:
        Spearman's correlation for each part of speech and for "all"; and "coverage", the share of the pairs that count.
    """
    cosines = _cosines(vectors, simlex)
    scores = {part: _spearman(cosines, simlex, rows, part) for part, rows in _rows(simlex).items()}
    return scores | {"coverage": float(np.isfinite(cosines).mean())}


def two_fold(candidates: Sequence[Vectors], simlex: SimLex, seed: int = 0) -> dict[str, float]:
    """`similarity` after tuning: choose a candidate on one half of the pairs and score it on the other, both ways.

    Each part of speech is halved and tuned apart. Only pairs that every candidate covers count.

    Args:
        candidates: Vectors to choose among.
        simlex: The ratings.
        seed: Fixes the halves.

    Returns:
        As `similarity`, averaged over the two ways.
    """
    cosines, scores = _all_cosines(candidates, simlex), {}
    covered = np.isfinite(cosines).all(0)
    for part, rows in _rows(simlex).items():
        halves = np.array_split(np.random.default_rng(seed).permutation(rows[covered[rows]]), 2)
        scores[part] = _tuned([np.array([_spearman(own, simlex, half, part) for own in cosines]) for half in halves])
    return scores | {"coverage": float(covered.mean())}


def gain(
    candidates: Sequence[Vectors], baseline: Vectors, simlex: SimLex, *, draws: int = 1000, seed: int = 0
) -> dict[str, tuple[float, float, float]]:
    """How far `two_fold` of the candidates is above that of a baseline, such as the input vectors.

    Each draw halves the pairs afresh. For the interval, it also resamples each half before it tunes.

    Args:
        candidates: Vectors to choose among.
        baseline: The vectors to beat.
        simlex: The ratings.
        draws: Of the bootstrap.
        seed: Fixes them.

    Returns:
        For each part of speech and for "all": the mean gain over the halvings, and the ends of a 95% interval.
    """
    require_count("draws", draws, 20)
    table = np.vstack([_all_cosines(candidates, simlex), _cosines(baseline, simlex), simlex.ratings])
    rng, covered, found = np.random.default_rng(seed), np.isfinite(table).all(0), {}

    def difference(halves: Sequence[np.ndarray]) -> float:
        ranks = [scipy.stats.rankdata(table[:, half], axis=1).T for half in halves]
        scores = [correlation(own[:, :-1], np.broadcast_to(own[:, -1:], own[:, :-1].shape)) for own in ranks]
        return _tuned([own[:-1] - own[-1] for own in scores])

    for part, rows in _rows(simlex).items():
        if len(rows := rows[covered[rows]]) < 10:
            raise InputError(
                f"only {len(rows)} pairs of {part!r} are covered, and an interval needs 10; give more words"
            )
        splits = [np.array_split(rng.permutation(rows), 2) for _ in range(draws)]
        low, high = np.quantile([difference([rng.choice(x, len(x)) for x in own]) for own in splits], [0.025, 0.975])
        found[part] = float(np.mean([difference(own) for own in splits])), float(low), float(high)
    return found


def _tuned(scores: Sequence[np.ndarray]) -> float:
    """From each half's score of each candidate."""
    return float((scores[0][scores[1].argmax()] + scores[1][scores[0].argmax()]) / 2)


def _all_cosines(candidates: Sequence[Vectors], simlex: SimLex) -> np.ndarray:
    if not candidates:
        raise InputError("there are no candidates; give the vectors of each setting")
    return np.array([_cosines(vectors, simlex) for vectors in candidates])


def _rows(simlex: SimLex) -> dict[str, np.ndarray]:
    parts = {part: np.flatnonzero(np.array(simlex.parts) == part) for part in dict.fromkeys(simlex.parts or ())}
    return parts | {"all": np.arange(len(simlex.pairs))}


def _cosines(vectors: Vectors, simlex: SimLex) -> np.ndarray:
    cosines = np.full(len(simlex.pairs), np.nan)
    if not (covered := [i for i, pair in enumerate(simlex.pairs) if all(word in vectors for word in pair)]):
        raise InputError("no pair has vectors for both its words; check that the languages match")
    a, b = (vectors[[simlex.pairs[i][side] for i in covered]].astype(np.float64) for side in (0, 1))
    cosines[covered] = (a * b).sum(1) / np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-300)
    return cosines


def _spearman(cosines: np.ndarray, simlex: SimLex, rows: np.ndarray, part: str) -> float:
    rows = rows[np.isfinite(cosines[rows])]
    if len(rows) < 3 or not np.ptp(cosines[rows]) or not np.ptp(simlex.ratings[rows]):
        warn(f"too few different pairs are covered to score {part!r}, so its score is NaN")
        return math.nan
    return float(scipy.stats.spearmanr(cosines[rows], simlex.ratings[rows]).statistic)
