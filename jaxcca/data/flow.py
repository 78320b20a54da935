from jaxcca.data.streams.flow import Flow as Flow  # noqa: F401  # forwarded
from jaxcca.data.streams.flow import Place as Place  # noqa: F401  # forwarded
from jaxcca.data.streams.flow import Window as Window  # noqa: F401  # forwarded
