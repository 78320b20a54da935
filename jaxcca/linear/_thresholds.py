from jaxcca.linear._sparsity import View as View  # noqa: F401  # forwarded
from jaxcca.linear._sparsity import shrunk as shrunk  # noqa: F401  # forwarded
from jaxcca.linear._sparsity import sweep as sweep  # noqa: F401  # forwarded
from jaxcca.linear._sparsity import unit as unit  # noqa: F401  # forwarded
