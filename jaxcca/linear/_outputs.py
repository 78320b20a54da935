from jaxcca.linear._joint import cca_of_outputs as of_outputs  # noqa: F401  # forwarded
from jaxcca.linear._joint import cca_of_output_joint as of_joint  # noqa: F401  # forwarded
from jaxcca.linear._joint import in_trained_order as as_trained  # noqa: F401  # forwarded
from jaxcca.linear._joint import require_output_rank as require_rank  # noqa: F401  # forwarded
from jaxcca.linear._joint import require_finite_outputs as require_finite  # noqa: F401  # forwarded
