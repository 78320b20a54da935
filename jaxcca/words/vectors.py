"""Words with a vector each."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxcca import retrieval
from jaxcca._core.errors import InputError, optional, require_count


class Vectors:
    """`values` has a row for each of the `words`. A word is looked up as written, then in any case."""

    def __init__(self, words: Iterable[str], values: ArrayLike) -> None:
        self.words, self.values = [str(word) for word in words], np.asarray(values, np.float32)
        if self.values.ndim != 2 or len(self.values) != len(self.words):
            raise InputError(
                f"there are {len(self.words)} words and values of shape {self.values.shape}; give a row each"
            )
        if not (finite := np.isfinite(self.values).all(1)).all():
            raise InputError(f"the vector of {self.words[finite.argmin()]!r} is not finite; remove that word")

    @classmethod
    def from_encoder(cls, name: str, words: Iterable[str]) -> "Vectors":
        """From a sentence-transformers model, by its name on the Hugging Face hub or its folder."""
        words = list(dict.fromkeys(words))
        try:
            model = optional("sentence_transformers", "encoder").SentenceTransformer(name)
        except OSError as error:
            raise InputError(f"cannot load the encoder {name!r}; check its name and your connection") from error
        return cls(words, model.encode(words, batch_size=256))

    @functools.cached_property
    def _rows(self) -> tuple[dict[str, int], dict[str, int]]:
        # Files list common words first, so of two spellings the first wins.
        numbered = list(enumerate(self.words))[::-1]
        return {word: i for i, word in numbered}, {_folded(word): i for i, word in numbered}

    def _row(self, word: str) -> int:
        return self._rows[0].get(word, self._rows[1].get(_folded(word), -1))

    def __contains__(self, word: str) -> bool:
        return self._row(word) >= 0

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, words: str | Sequence[str]) -> np.ndarray:
        """One word's vector, or a row for each of several."""
        if isinstance(words, str):
            return self[[words]][0]
        if unknown := [word for word in words if word not in self]:
            raise InputError(
                f"{len(unknown)} word(s) have no vector, first {unknown[0]!r}; test with `word in vectors`"
            )
        return self.values[[self._row(word) for word in words]]

    def map(self, function: Callable[[np.ndarray], ArrayLike]) -> "Vectors":
        """The same words in another space, as in `vectors.map(fitted.transform)`."""
        return Vectors(self.words, function(self.values))

    def nearest(self, word: str, k: int = 5, among: "Vectors | None" = None) -> list[tuple[str, float]]:
        """The k nearest other words and their cosines; or the nearest `among` another language's, in one space."""
        require_count("k", k)
        others, own = (self, self._row(word)) if among is None else (among, -1)
        indices, scores = retrieval.top_k(self[[word]], others.values, min(k + 1, len(others)))
        return [(others.words[i], float(score)) for i, score in zip(indices[0], scores[0], strict=True) if i != own][:k]

    def __repr__(self) -> str:
        return f"Vectors({len(self):,} words, {self.values.shape[1]} dimensions)"


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold().replace("ё", "е")
