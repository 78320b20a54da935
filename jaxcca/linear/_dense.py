from jaxcca.linear._joint import cca_of_joint as of_pair  # noqa: F401  # forwarded
from jaxcca.linear._joint import gcca_of_joint as of_many  # noqa: F401  # forwarded
from jaxcca.linear._solution import checked_solution as checked  # noqa: F401  # forwarded
from jaxcca.linear._solution import require_ranks as require_ranks  # noqa: F401  # forwarded
from jaxcca.linear._solution import count_forced as forced  # noqa: F401  # forwarded
