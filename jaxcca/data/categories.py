from jaxcca.data.tables.labels import MOST_LEVELS as MOST_LEVELS  # noqa: F401  # forwarded
from jaxcca.data.tables.labels import Levels as Levels  # noqa: F401  # forwarded
from jaxcca.data.tables.labels import levels_of_given as learn  # noqa: F401  # forwarded
from jaxcca.data.tables.labels import as_indicators as encode  # noqa: F401  # forwarded
from jaxcca.data.tables.labels import new_levels as new_levels  # noqa: F401  # forwarded
from jaxcca.data.tables.labels import as_levels as as_levels  # noqa: F401  # forwarded
from jaxcca.data.tables.labels import as_categorical as declared  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import converts_to_float as is_number  # noqa: F401  # forwarded
