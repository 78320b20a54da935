from jaxcca.data.text.ngrams import Sentences as Sentences  # noqa: F401  # forwarded
