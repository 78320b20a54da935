from jaxcca.linear._base import PenalizedModel as PenalizedModel  # noqa: F401  # forwarded
from jaxcca.linear._base import Penalty as Penalty  # noqa: F401  # forwarded
from jaxcca.linear._base import for_given as for_given  # noqa: F401  # forwarded
from jaxcca.linear._base import for_labels as for_labels  # noqa: F401  # forwarded
from jaxcca.linear._base import candidates as candidates  # noqa: F401  # forwarded
from jaxcca.linear._base import chosen_from as chosen_from  # noqa: F401  # forwarded
from jaxcca.linear._base import unpenalized as unpenalized  # noqa: F401  # forwarded
