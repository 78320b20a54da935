"""Sentences as sparse tf-idf rows of word and character n-grams, or as rows of word numbers."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError, Positive, Whole, require_count, require_fields, warn
from jaxcca.data.ngrams import Sentences, new_numbers
from jaxcca.data.words import Lexicon, learn_lexicon, normalize, tokenizer, with_spaces

_MOST_TOKENS, _MOST_WORDS, _LONGEST_NGRAM = 1000, 30_000, 10


@dataclasses.dataclass(frozen=True)
class TextFeatures:
    """How sentences become sparse rows of tf-idf.

    Args:
        words: How many of the commonest word n-grams to keep; 0 for none.
        characters: The same for character n-grams, which stay within words.
        word_ngrams: Their least and greatest lengths.
        character_ngrams: The same for characters.
        word_weight: The length of the words' block in each row. That of the characters is 1.
    """

    words: Whole = 4000
    characters: int = 4000
    word_ngrams: tuple[int, int] = (1, 2)
    character_ngrams: tuple[int, int] = (3, 3)
    word_weight: Positive = 0.7

    def __post_init__(self) -> None:
        require_fields(self)
        require_count("characters", self.characters, 0 if self.words else 1)
        for name in ("word_ngrams", "character_ngrams"):
            lengths = getattr(self, name)
            if np.shape(lengths) != (2,) or not 1 <= lengths[0] <= lengths[1]:
                raise InputError(f"{name}={lengths!r} is not valid; give the least and greatest, as in (1, 2)")
            require_count(f"the least of {name}", lengths[0])
            require_count(f"the greatest of {name}", lengths[1], most=_LONGEST_NGRAM)


# A table has no covariance to estimate, so it gains from rare n-grams.
FOR_TABLES = TextFeatures(words=20_000, characters=20_000, character_ngrams=(3, 4))


class Block(NamedTuple):
    """One kind of n-gram, as learned: `analyzer` is "word", "char_wb" or "tokens". All of it is plain JSON."""

    analyzer: str
    lengths: Sequence[int]
    weight: float
    terms: list[str]
    idf: list[float]
    lexicon: Lexicon = None  # the first block's is that of all


def learn(
    sentences: list[str], settings: TextFeatures, name: str, finds_words: bool = True, keeps_rare: bool = False
) -> tuple[tuple[Block, ...], Any]:
    """Choose the vocabulary, and return it with the sentences' features.

    A run that an earlier release began needs that release's words. Before format 3, none `finds_words` with a
    lexicon. Format 3 `keeps_rare` words in it, which a single sentence has.
    """
    if not any(sentence.strip() for sentence in sentences):
        raise InputError(f"every sentence of {name} is empty; check the input")
    lexicon = learn_lexicon(sentences, least_rows=1 if keeps_rare else 2) if finds_words else None
    blocks: list[Block] = []
    counts, split = [], Sentences(sentences, lexicon)
    for analyzer, limit, lengths, weight in (
        ("word", settings.words, settings.word_ngrams, settings.word_weight),
        ("char_wb", settings.characters, settings.character_ngrams, 1.0),
    ):
        if not limit:
            continue
        numbers = new_numbers()
        matrix = split.count(analyzer, lengths, numbers.__getitem__)
        frequency, terms = np.bincount(matrix.indices), list(numbers)
        # An n-gram of a single sentence can only be memorised. Of equally common ones, the first in order stay.
        repeated = np.array(sorted(np.flatnonzero(frequency > 1).tolist(), key=terms.__getitem__), int)
        if len(keep := repeated[np.sort(np.argsort(-frequency[repeated], kind="stable")[:limit])]):
            idf = 1 + np.log((1 + len(sentences)) / (1 + frequency[keep]))
            kept = [terms[column] for column in keep]
            blocks.append(Block(analyzer, [int(n) for n in lengths], float(weight), kept, idf.tolist()))
            counts.append(matrix[:, keep])
    if not blocks:
        raise InputError(f"no n-gram occurs in two sentences of {name}; give more sentences, or shorter n-grams")
    return (blocks[0]._replace(lexicon=lexicon), *blocks[1:]), _weigh(blocks, counts, name)


def features(sentences: list[str], blocks: Sequence[Block], name: str) -> Any:
    split = Sentences(sentences, blocks[0].lexicon)

    def count(block: Block) -> Any:
        numbers = {term: column for column, term in enumerate(block.terms)}
        return split.count(block.analyzer, block.lengths, lambda term: numbers.get(term, -1), len(numbers))

    return _weigh(blocks, list(map(count, blocks)), name)


def learn_tokens(
    sentences: list[str], name: str, finds_words: bool = True, keeps_rare: bool = False
) -> tuple[tuple[Block, ...], np.ndarray]:
    """Number the words that two sentences have, and return them with the rows. The options are as in `learn`."""
    least_rows = 1 if keeps_rare or not finds_words else 2
    lexicon = learn_lexicon(sentences, least_rows) if finds_words else None
    split = _tokens(sentences, lexicon)
    counts = Counter(word for words in split for word in words)
    rows = Counter(word for words in split for word in set(words))
    terms = [word for word, count in counts.most_common() if count > 1 and rows[word] >= least_rows][:_MOST_WORDS]
    if not terms:
        raise InputError(f"no word occurs in two sentences of {name}; give more sentences")
    blocks = (Block("tokens", [1, max(map(len, split))], 1.0, terms, [], lexicon),)
    return blocks, token_rows(sentences, blocks, name)


def token_rows(sentences: list[str], blocks: Sequence[Block], name: str) -> np.ndarray:
    """0 pads a row, and 1 is any unknown word. The rows are as wide as in training, or a power of two if longer."""
    number = {word: i for i, word in enumerate(blocks[0].terms, 2)}
    split = [[number.get(word, 1) for word in words] for words in _tokens(sentences, blocks[0].lexicon)]
    if (longest := max(lengths := list(map(len, split)))) > _MOST_TOKENS:
        raise InputError(
            f"{name} has {longest:,} words in row {lengths.index(longest)}, and an LSTM takes at most "
            f"{_MOST_TOKENS:,}; split it, or use a model of n-grams such as Contrastive"
        )
    width = blocks[0].lengths[1] if longest <= blocks[0].lengths[1] else 2 ** (longest - 1).bit_length()
    rows = np.array([(tokens + [0] * width)[:width] for tokens in split], np.int32)
    known = np.array([False, False, *(any(map(str.isalnum, term)) for term in blocks[0].terms)])
    _warn_of_unknown(np.flatnonzero(~known[rows].any(1)), name)
    return rows


def _tokens(sentences: list[str], lexicon: Lexicon) -> list[list[str]]:
    tokenize = tokenizer(lexicon)
    return [tokenize(with_spaces(normalize(sentence), lexicon)) for sentence in sentences]


def _weigh(blocks: Sequence[Block], counts: list[Any], name: str) -> Any:
    """(1 + log count) × idf, with each block of each row scaled to the block's weight."""
    _warn_if_unknown(blocks[0], counts[0], name)
    parts = []
    for block, count in zip(blocks, counts, strict=True):
        part = sparse.csr_array(count).sorted_indices()
        values = (1 + np.log(part.data, dtype=np.float64)) * np.asarray(block.idf)[part.indices]
        rows = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))
        part.data = (block.weight * values / np.sqrt(np.bincount(rows, values**2))[rows]).astype(np.float32)
        parts.append(part)
    return sparse.hstack(parts, format="csr")


def _warn_if_unknown(block: Block, counts: Any, name: str) -> None:
    wordlike = np.array([any(map(str.isalnum, term)) for term in block.terms], np.float32)
    _warn_of_unknown(np.flatnonzero(counts @ wordlike == 0), name)


def _warn_of_unknown(rows: np.ndarray, name: str) -> None:
    if len(rows):
        warn(
            f"{name}: {len(rows)} sentence(s) are empty or have only unknown words, first in row {rows[0]} "
            f"(line {rows[0] + 1}); their scores say little, so check the language or leave them out"
        )
