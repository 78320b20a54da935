from jaxcca.data.tables.preparation import Preparation as Preparation  # noqa: F401  # forwarded
from jaxcca.data.tables.preparation import Prepare as Prepare  # noqa: F401  # forwarded
from jaxcca.data.tables.preparation import Kind as Kind  # noqa: F401  # forwarded
from jaxcca.data.tables.preparation import kinds_of as kinds_of  # noqa: F401  # forwarded
