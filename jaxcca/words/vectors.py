"""Words with a vector each."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxcca import retrieval
from jaxcca._core.errors import InputError, optional, require_count


class Vectors:
    """Words with a vector each. A word is looked up as written, then in any case.

    Args:
        words: In the order of the rows.
        values: Words × dimensions.
    """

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
        """Move to another space.

        Args:
            function: From rows to rows, such as `fitted.transform`.

        Returns:
            The same words, with the new vectors.
        """
        return Vectors(self.words, function(self.values))

    def nearest(self, word: str, k: int = 5, among: "Vectors | None" = None) -> list[tuple[str, float]]:
        """A word's neighbours.

        Args:
            word: One that has a vector.
            k: How many.
            among: Another language's vectors in the same space, to search in place of these.

        Returns:
            Words and their cosines, nearest first.
        """
        require_count("k", k)
        others, own = (self, self._row(word)) if among is None else (among, -1)
        indices, scores = retrieval.top_k(self[[word]], others.values, min(k + 1, len(others)))
        return [(others.words[i], float(score)) for i, score in zip(indices[0], scores[0], strict=True) if i != own][:k]

    def __repr__(self) -> str:
        return f"Vectors({len(self):,} words, {self.values.shape[1]} dimensions)"


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold().replace("ё", "е")
