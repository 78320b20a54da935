from jaxcca.data.streams.stream import Stream as Stream  # noqa: F401  # forwarded
from jaxcca.data.streams.stream import Sampler as Sampler  # noqa: F401  # forwarded
from jaxcca.data.streams.stream import prefetched as prefetched  # noqa: F401  # forwarded
from jaxcca.data.streams.stream import read_stream as read  # noqa: F401  # forwarded
from jaxcca.data.streams.stream import read_again as reread  # noqa: F401  # forwarded
from jaxcca.data.streams.stream import require_repeatable as require_repeatable  # noqa: F401  # forwarded
from jaxcca.data.streams.stream import unchanging as unchanging  # noqa: F401  # forwarded
