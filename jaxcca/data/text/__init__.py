"""Sentences become matrices. Begin with `vocabulary`."""

from jaxcca.data.text.vocabulary import TextFeatures as TextFeatures  # noqa: F401  # forwarded
from jaxcca.data.text.vocabulary import FOR_TABLES as FOR_TABLES  # noqa: F401  # forwarded
from jaxcca.data.text.vocabulary import Block as Block  # noqa: F401  # forwarded
from jaxcca.data.text.vocabulary import learn_ngrams as learn  # noqa: F401  # forwarded
from jaxcca.data.text.vocabulary import tf_idf_rows as features  # noqa: F401  # forwarded
from jaxcca.data.text.vocabulary import learn_tokens as learn_tokens  # noqa: F401  # forwarded
from jaxcca.data.text.vocabulary import token_rows as token_rows  # noqa: F401  # forwarded
