from jaxcca.stats.covariances import as_tables as tables  # noqa: F401  # forwarded
from jaxcca.stats.whitening import WhiteRegression as OnWhite  # noqa: F401  # forwarded
