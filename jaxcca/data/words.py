from jaxcca.data.text.words import Lexicon as Lexicon  # noqa: F401  # forwarded
from jaxcca.data.text.words import normalize as normalize  # noqa: F401  # forwarded
from jaxcca.data.text.words import tokenizer as tokenizer  # noqa: F401  # forwarded
from jaxcca.data.text.words import with_spaces as with_spaces  # noqa: F401  # forwarded
from jaxcca.data.text.words import without_spaces as without_spaces  # noqa: F401  # forwarded
from jaxcca.data.text.words import count_words as count_words  # noqa: F401  # forwarded
from jaxcca.data.text.words import learn_lexicon as learn_lexicon  # noqa: F401  # forwarded
