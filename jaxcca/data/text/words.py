"""Where words begin and end: by Unicode's character properties, and by a lexicon in scripts that have no spaces.

A run is a stretch of letters of such a script, as Chinese, Japanese and Thai are. It is split into the words that cost
least in all, by a lexicon that is learned from the training sentences.
"""

import itertools
import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import regex

# What each word costs in a split, in nats. A model saved with none keeps Python's \w, which has no vowel signs.
Lexicon = dict[str, float] | None

# Unicode's line breaking tells which letters stand with no spaces between words: Han, kana, Thai, Khmer and others.
_UNSPACED = r"[\w&&[\p{lb=ID}\p{lb=CJ}\p{lb=SA}\p{lb=NS}]]\p{M}*"
_LETTER = regex.compile(rf"(?V1){_UNSPACED}")
_RUN = regex.compile(rf"(?V1)(?:{_UNSPACED})+")
_SPACE_BETWEEN_LETTERS = regex.compile(rf"(?V1)(?<=(?:^| ){_UNSPACED}) (?={_UNSPACED}(?: |$))")
_TOKEN = r"\w+|[^\w\s]"

_LONGEST_WORD = 8  # letters. Longer words are rare, and the time of a split grows with this
_LETTERS_PER_WORD = 3  # on average, roughly
# A lexicon is learned from about this many characters, and from the start of each sentence. That bounds its time.
_SAMPLED_CHARACTERS = 300_000
_SAMPLED_PER_SENTENCE = 1000
_ROUNDS = 4  # of estimating the costs from the last split
_UNKNOWN_COST = 30.0  # of a letter that is not in the lexicon. It is above that of any letter that is
_UNUSED_COUNT = 0.5  # of a letter that no split left alone, so that it still has a cost
_BREVITY = 0.01  # the weight of a penalty on long words, against phrases that pass for words


def normalize(sentence: str) -> str:
    """Return text without case, and with one spelling for characters that Unicode can write in several ways."""
    return unicodedata.normalize("NFKC", sentence).casefold()


def tokenizer(lexicon: Lexicon) -> Callable[[str], list[str]]:
    """Return a function that finds the words and marks of punctuation in text that has been through `with_spaces`."""
    engine = re if lexicon is None else regex
    return engine.compile(_TOKEN).findall


def with_spaces(text: str, lexicon: Lexicon) -> str:
    """Put spaces between the words of a script that has none. With an empty lexicon, each letter is a word."""
    if lexicon is None or text.isascii():
        return text
    return _RUN.sub(lambda run: f" {' '.join(_cheapest_split(run[0], lexicon))} ", text)


def without_spaces(words: Iterable[str]) -> str:
    """Join words into a sentence, and take out the spaces that `with_spaces` puts in for an empty lexicon."""
    text = " ".join(words)
    return text if text.isascii() else _SPACE_BETWEEN_LETTERS.sub("", text)


def count_words(text: str) -> float:
    """Return roughly how many words a text has, in any script."""
    rest, n_letters = _LETTER.subn(" ", text)
    return len(rest.split()) + n_letters / _LETTERS_PER_WORD


def learn_lexicon(sentences: Sequence[str], least_rows: int = 2) -> dict[str, float]:
    """Find the words of the scripts that have no spaces, and the cost of each.

    A lexicon is saved, so it holds only words and letters that occur in at least `least_rows` of the sentences.
    """
    n_copies = Counter(normalize(text) for text in sentences if not text.isascii())
    sample = _sampled_runs(n_copies)
    runs = list(itertools.chain.from_iterable(sample.values()))
    n_rows_with: Counter[str] = Counter()
    if 2 * len(set(runs)) < len(runs):  # runs that repeat are words, which somebody has parted already
        for text, count in n_copies.items():
            n_rows_with.update(dict.fromkeys(_RUN.findall(text), count))
        lexicon = dict.fromkeys(sorted(n_rows_with), 1.0)
    else:
        lexicon = _unigram_costs(runs)
        for text, its_runs in sample.items():
            words = [piece for run in its_runs for piece in _pieces(run) if piece in lexicon]
            n_rows_with.update(dict.fromkeys(words, n_copies[text]))
    return {word: cost for word, cost in lexicon.items() if n_rows_with[word] >= least_rows}


def _sampled_runs(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return some of the texts that have runs, with their runs. They are chosen by hash, so order does not matter."""
    shuffled = sorted(filter(_RUN.search, texts), key=lambda text: (zlib.crc32(ascii(text).encode()), text))
    sample = {}
    n_characters = 0
    for text in shuffled:
        if n_characters >= _SAMPLED_CHARACTERS:
            break
        start = text[:_SAMPLED_PER_SENTENCE]
        sample[text] = _RUN.findall(start)
        n_characters += len(start)
    return sample


def _pieces(run: str) -> Iterator[str]:
    """Yield each stretch of a run that is short enough to be a word."""
    letters = _LETTER.findall(run)
    for start in range(len(letters)):
        yield from itertools.accumulate(letters[start : start + _LONGEST_WORD])


def _unigram_costs(runs: list[str]) -> dict[str, float]:
    """Find the stretches of letters that describe the runs most briefly: a unigram model, by Viterbi training.

    A word costs its surprise, and its share of the cost of spelling it out once.
    """
    letters = Counter(letter for run in runs for letter in _LETTER.findall(run))
    n_letters = letters.total()
    letter_costs = {letter: math.log(2 * n_letters / count) for letter, count in letters.items()}

    def candidates(words: Iterable[str]) -> dict[str, float]:
        """Return the count of each letter, and of each longer word that repeats."""
        repeated = {word: count for word, count in Counter(words).items() if count > 1 or word in letters}
        return dict.fromkeys(letters, _UNUSED_COUNT) | repeated

    def costs(counts: Mapping[str, float]) -> dict[str, float]:
        total = sum(counts.values())
        lexicon = {}
        for word, count in counts.items():
            spelling = spelling_costs[word]
            share = 0 if word in letters else 1 / count
            lexicon[word] = round(math.log(total / count) + spelling * (share + _BREVITY * spelling), 3)
        return lexicon

    counts = candidates(piece for run in runs for piece in _pieces(run))
    spelling_costs = {word: sum(map(letter_costs.__getitem__, _LETTER.findall(word))) for word in counts}
    for _ in range(_ROUNDS - 1):
        lexicon = costs(counts)
        counts = candidates(word for run in runs for word in _cheapest_split(run, lexicon))
    return costs(counts)


def _cheapest_split(run: str, lexicon: dict[str, float]) -> list[str]:
    """Return the words of a run that cost least in all, by dynamic programming over its letters."""
    edges = [0, *(letter.end() for letter in _LETTER.finditer(run))]  # a letter may be several characters
    # For the first j letters: what their cheapest split costs, and at which letter its last word starts.
    costs = [0.0]
    last_starts = [0]
    for j, end in enumerate(edges[1:], 1):
        best_start = j - 1
        best_cost = costs[-1] + lexicon.get(run[edges[best_start] : end], _UNKNOWN_COST)
        for i in range(max(0, j - _LONGEST_WORD), j - 1):
            word = run[edges[i] : end]
            if word in lexicon and costs[i] + lexicon[word] < best_cost:
                best_start = i
                best_cost = costs[i] + lexicon[word]
        costs.append(best_cost)
        last_starts.append(best_start)

    words = []
    j = len(edges) - 1
    while j:
        words.append(run[edges[last_starts[j]] : edges[j]])
        j = last_starts[j]
    return words[::-1]
