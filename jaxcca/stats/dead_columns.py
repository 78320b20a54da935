from jaxcca.data.tables.screening import LEAST_WIDTH as LEAST_WIDTH  # noqa: F401  # forwarded
from jaxcca.data.tables.screening import faint as faint  # noqa: F401  # forwarded
from jaxcca.data.tables.screening import ranges as ranges  # noqa: F401  # forwarded
from jaxcca.data.tables.screening import stands_out as stands_out  # noqa: F401  # forwarded
from jaxcca.data.tables.screening import without_faint as without_faint  # noqa: F401  # forwarded
