from jaxcca.stats.covariances import centred_unit_columns as standard  # noqa: F401  # forwarded
from jaxcca.stats.covariances import indicators as indicators  # noqa: F401  # forwarded
from jaxcca.stats.covariances import unit_columns as unit_columns  # noqa: F401  # forwarded
from jaxcca.stats.whitening import orthonormal as orthonormal  # noqa: F401  # forwarded
from jaxcca.stats.whitening import principal_scores as principal_scores  # noqa: F401  # forwarded
from jaxcca.stats.whitening import project_out as beside  # noqa: F401  # forwarded
from jaxcca.stats.whitening import regressors as regressors  # noqa: F401  # forwarded
