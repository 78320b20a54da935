from jaxcca.data.tables.schema import Schema as Schema  # noqa: F401  # forwarded
from jaxcca.data.tables.schema import learn_schema as learn  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import is_pandas as is_pandas  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import is_strings as is_strings  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import as_sentences as sentences  # noqa: F401  # forwarded
from jaxcca.data.inputs import paired as paired  # noqa: F401  # forwarded
