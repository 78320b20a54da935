from jaxcca.data.tables.spelling import NO_LABEL as NO_LABEL  # noqa: F401  # forwarded
from jaxcca.data.tables.spelling import NO_NUMBER as NO_NUMBER  # noqa: F401  # forwarded
from jaxcca.data.tables.spelling import are_numbers as are_numbers  # noqa: F401  # forwarded
from jaxcca.data.tables.spelling import is_number as is_number  # noqa: F401  # forwarded
from jaxcca.data.tables.spelling import is_word as is_word  # noqa: F401  # forwarded
