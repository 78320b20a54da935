from jaxcca.linear._solution import unit_variance as unit_variance  # noqa: F401  # forwarded
from jaxcca.linear._solution import leading_signs as leading_signs  # noqa: F401  # forwarded
