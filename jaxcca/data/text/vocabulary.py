"""Sentences as matrices: sparse tf-idf rows of word and character n-grams, or rows of word numbers for an LSTM.

A vocabulary is a tuple of `Block`s. It is learned from the training sentences, and kept in the input's schema.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxcca._core.errors import InputError, Positive, Whole, require_count, require_fields, warn
from jaxcca._core.types import RowNumbers
from jaxcca.data.text.ngrams import Sentences, new_numbering
from jaxcca.data.text.words import Lexicon, learn_lexicon, normalize, tokenizer, with_spaces

# Each of these bounds the time and memory that text can take.
_MOST_TOKENS = 1000  # in a sentence that is read word by word
_MOST_WORDS = 30_000  # that get a number
_LONGEST_NGRAM = 10

# The first two word numbers are reserved.
_PADDING = 0
_UNKNOWN = 1
_FIRST_WORD = 2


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


DEFAULT_FEATURES = TextFeatures()
# An embedding table has no covariance to estimate, so it gains from rare n-grams.
FOR_TABLES = TextFeatures(words=20_000, characters=20_000, character_ngrams=(3, 4))


class Block(NamedTuple):
    """The columns for one kind of n-gram. All of it is plain JSON, and the fields are saved by name.

    Attributes:
        analyzer: "word" or "char_wb", as in scikit-learn; or "tokens" for word numbers.
        lengths: The least and greatest lengths of an n-gram. For tokens, the greatest is the longest sentence's.
        weight: The length to which this block of each row is scaled.
        terms: The n-gram of each column, or the word of each number.
        idf: Each term's inverse document frequency.
        lexicon: The words of scripts that have no spaces. The first block's serves all.
    """

    analyzer: str
    lengths: Sequence[int]
    weight: float
    terms: list[str]
    idf: list[float]
    lexicon: Lexicon = None


def learn_ngrams(
    sentences: list[str], settings: TextFeatures, name: str, finds_words: bool = True, keeps_rare: bool = False
) -> tuple[tuple[Block, ...], sparse.csr_array]:
    """Choose a vocabulary of n-grams, and return it with the sentences' rows of tf-idf. `name` is for errors.

    A run that an earlier release began needs that release's words. Before format 3, none `finds_words` with a
    lexicon. Format 3 `keeps_rare` words in it, which a single sentence has.
    """
    if not any(sentence.strip() for sentence in sentences):
        raise InputError(f"every sentence of {name} is empty; check the input")
    lexicon = learn_lexicon(sentences, least_rows=1 if keeps_rare else 2) if finds_words else None
    split = Sentences(sentences, lexicon)
    blocks = []
    counts = []
    for analyzer, limit, lengths, weight in (
        ("word", settings.words, settings.word_ngrams, settings.word_weight),
        ("char_wb", settings.characters, settings.character_ngrams, 1.0),
    ):
        if not limit:
            continue
        columns = new_numbering()
        all_counts = split.count(analyzer, lengths, columns.__getitem__)
        all_terms = list(columns)
        n_sentences_with = np.bincount(all_counts.indices)
        kept = _commonest(all_terms, n_sentences_with, limit)
        if len(kept):
            terms = [all_terms[column] for column in kept]
            idf = 1 + np.log((1 + len(sentences)) / (1 + n_sentences_with[kept]))
            blocks.append(Block(analyzer, [int(n) for n in lengths], float(weight), terms, idf.tolist()))
            counts.append(all_counts[:, kept])
    if not blocks:
        raise InputError(f"no n-gram occurs in two sentences of {name}; give more sentences, or shorter n-grams")
    blocks[0] = blocks[0]._replace(lexicon=lexicon)
    return tuple(blocks), _tf_idf(blocks, counts, name)


def _commonest(terms: list[str], n_sentences_with: np.ndarray, limit: int) -> Int[np.ndarray, " kept"]:
    """Return the columns of at most `limit` terms, in alphabetical order. Of equally common ones, the first stay."""
    repeated = np.flatnonzero(n_sentences_with > 1)  # an n-gram of a single sentence can only be memorised
    alphabetical = np.array(sorted(repeated.tolist(), key=terms.__getitem__), int)
    commonest = np.argsort(-n_sentences_with[alphabetical], kind="stable")[:limit]
    return alphabetical[np.sort(commonest)]


def tf_idf_rows(sentences: list[str], blocks: Sequence[Block], name: str) -> sparse.csr_array:
    """Return sentences × n-grams for a vocabulary that `learn_ngrams` chose. `name` is for warnings."""
    split = Sentences(sentences, blocks[0].lexicon)

    def count(block: Block) -> sparse.csr_array:
        columns = {term: column for column, term in enumerate(block.terms)}
        return split.count(block.analyzer, block.lengths, lambda term: columns.get(term, -1), len(columns))

    return _tf_idf(blocks, list(map(count, blocks)), name)


def _tf_idf(blocks: Sequence[Block], counts: list[sparse.csr_array], name: str) -> sparse.csr_array:
    """Turn each block's counts into (1 + log count) × idf, and scale each block of each row to the block's weight."""
    n_known = counts[0] @ _is_wordlike(blocks[0].terms).astype(np.float32)
    _warn_of_unknown(np.flatnonzero(n_known == 0), name)
    parts = []
    for block, count in zip(blocks, counts, strict=True):
        part = sparse.csr_array(count).sorted_indices()
        values = (1 + np.log(part.data, dtype=np.float64)) * np.asarray(block.idf)[part.indices]
        rows = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))
        norms = np.sqrt(np.bincount(rows, values**2))
        part.data = (block.weight * values / norms[rows]).astype(np.float32)
        parts.append(part)
    return sparse.hstack(parts, format="csr")


def learn_tokens(
    sentences: list[str], name: str, finds_words: bool = True, keeps_rare: bool = False
) -> tuple[tuple[Block, ...], Int[np.ndarray, "sentences positions"]]:
    """Number the words that two sentences have, and return them with the rows. The rest is as in `learn_ngrams`."""
    least_rows = 1 if keeps_rare or not finds_words else 2
    lexicon = learn_lexicon(sentences, least_rows) if finds_words else None
    split = _tokens(sentences, lexicon)
    counts = Counter(word for words in split for word in words)
    n_sentences_with = Counter(word for words in split for word in set(words))
    terms = [word for word, count in counts.most_common() if count > 1 and n_sentences_with[word] >= least_rows]
    if not terms:
        raise InputError(f"no word occurs in two sentences of {name}; give more sentences")
    longest = max(map(len, split))
    blocks = (Block("tokens", [1, longest], 1.0, terms[:_MOST_WORDS], [], lexicon),)
    return blocks, token_rows(sentences, blocks, name)


def token_rows(sentences: list[str], blocks: Sequence[Block], name: str) -> Int[np.ndarray, "sentences positions"]:
    """Return each sentence's word numbers, for a vocabulary that `learn_tokens` chose.

    The rows are as wide as in training. Longer sentences widen them to a power of two, so that few shapes are compiled.
    """
    block = blocks[0]
    numbers = {word: number for number, word in enumerate(block.terms, _FIRST_WORD)}
    split = [[numbers.get(word, _UNKNOWN) for word in words] for words in _tokens(sentences, block.lexicon)]
    lengths = list(map(len, split))
    longest = max(lengths)
    if longest > _MOST_TOKENS:
        raise InputError(
            f"{name} has {longest:,} words in row {lengths.index(longest)}, and an LSTM takes at most "
            f"{_MOST_TOKENS:,}; split it, or use a model of n-grams such as Contrastive"
        )
    width = block.lengths[1]
    if longest > width:
        width = 2 ** (longest - 1).bit_length()
    rows = np.array([tokens + [_PADDING] * (width - len(tokens)) for tokens in split], np.int32)
    is_known_word = np.pad(_is_wordlike(block.terms), (_FIRST_WORD, 0))
    _warn_of_unknown(np.flatnonzero(~is_known_word[rows].any(1)), name)
    return rows


def _tokens(sentences: list[str], lexicon: Lexicon) -> list[list[str]]:
    """Split each sentence into its words and marks of punctuation."""
    tokenize = tokenizer(lexicon)
    return [tokenize(with_spaces(normalize(sentence), lexicon)) for sentence in sentences]


def _is_wordlike(terms: list[str]) -> np.ndarray:
    """Say of each term whether it has a letter or a digit. Known punctuation tells nothing of a sentence."""
    return np.array([any(map(str.isalnum, term)) for term in terms])


def _warn_of_unknown(rows: RowNumbers, name: str) -> None:
    if len(rows):
        warn(
            f"{name}: {len(rows)} sentence(s) are empty or have only unknown words, first in row {rows[0]} "
            f"(line {rows[0] + 1}); their scores say little, so check the language or leave them out"
        )
