"""Words with a vector each: what `read_vectors` gives, and what the similarity task scores."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxcca import retrieval
from jaxcca._core.errors import InputError, optional, require_count
from jaxcca.data.text.words import normalize

_ENCODED_AT_ONCE = 256  # words. They are short, so a batch can be larger than one of sentences


class Vectors:
    """Words with a vector each. A word is looked up as written, then in any case.

    Args:
        words: The words, in the order of the rows.
        values: Words × dimensions.
    """

    def __init__(self, words: Iterable[str], values: ArrayLike) -> None:
        self.words = [str(word) for word in words]
        self.values = np.asarray(values, np.float32)
        if self.values.ndim != 2 or len(self.values) != len(self.words):
            raise InputError(
                f"there are {len(self.words)} words and values of shape {self.values.shape}; give a row each"
            )
        is_finite = np.isfinite(self.values).all(1)
        if not is_finite.all():
            raise InputError(f"the vector of {self.words[is_finite.argmin()]!r} is not finite; remove that word")

    @classmethod
    def from_encoder(cls, name: str, words: Iterable[str]) -> "Vectors":
        """Embed words with a sentence-transformers model. It needs the extra `encoder`.

        Args:
            name: The model's name on the Hugging Face hub, or its folder.
            words: Those to embed.

        Returns:
            Their vectors.
        """
        words = list(dict.fromkeys(words))
        try:
            model = optional("sentence_transformers", "encoder").SentenceTransformer(name)
        except OSError as error:
            raise InputError(f"cannot load the encoder {name!r}; check its name and your connection") from error
        return cls(words, model.encode(words, batch_size=_ENCODED_AT_ONCE))

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return self._first_rows(self.words)

    @functools.cached_property
    def _folded_rows(self) -> dict[str, int]:
        return self._first_rows(map(_folded, self.words))

    @staticmethod
    def _first_rows(words: Iterable[str]) -> dict[str, int]:
        """Return the first row of each word. Files list common words first, so of two spellings the first wins."""
        rows: dict[str, int] = {}
        for row, word in enumerate(words):
            rows.setdefault(word, row)
        return rows

    def _row(self, word: str) -> int:
        """Return the row of a word as written, or else in any case; or -1 if it has none."""
        if word in self._rows:
            return self._rows[word]
        return self._folded_rows.get(_folded(word), -1)

    def __contains__(self, word: str) -> bool:
        return self._row(word) >= 0

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, words: str | Sequence[str]) -> np.ndarray:
        """Return one word's vector, or a row for each of several."""
        if isinstance(words, str):
            return self[[words]][0]
        unknown = [word for word in words if word not in self]
        if unknown:
            raise InputError(
                f"{len(unknown)} word(s) have no vector, first {unknown[0]!r}; test with `word in vectors`"
            )
        return self.values[[self._row(word) for word in words]]

    def map(self, function: Callable[[np.ndarray], ArrayLike]) -> "Vectors":
        """Move to another space.

        Args:
            function: From rows to rows, such as `fitted.transform`.

        Returns:
            The same words, with the new vectors.
        """
        return Vectors(self.words, function(self.values))

    def nearest(self, word: str, k: int = 5, among: "Vectors | None" = None) -> list[tuple[str, float]]:
        """Find a word's nearest neighbours.

        Args:
            word: One that has a vector.
            k: How many.
            among: Another language's vectors in the same space, to search in place of these.

        Returns:
            Words and their cosines, nearest first.
        """
        require_count("k", k)
        candidates = self if among is None else among
        itself = self._row(word) if among is None else None
        count = min(k + 1, len(candidates))  # one more, in case the word itself is among them
        rows, cosines = retrieval.top_k(self[[word]], candidates.values, count)
        matches = zip(rows[0], cosines[0], strict=True)
        neighbours = [(candidates.words[row], float(cosine)) for row, cosine in matches if row != itself]
        return neighbours[:k]

    def __repr__(self) -> str:
        return f"Vectors({len(self):,} words, {self.values.shape[1]} dimensions)"


def _folded(word: str) -> str:
    """Return a word without case. Russian is often written with е in place of ё, so those are merged too."""
    return normalize(word).replace("ё", "е")
