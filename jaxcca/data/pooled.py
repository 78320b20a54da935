from jaxcca.data.streams.processes import Pooled as Pooled  # noqa: F401  # forwarded
from jaxcca.data.streams.processes import require_alike as require_alike  # noqa: F401  # forwarded
