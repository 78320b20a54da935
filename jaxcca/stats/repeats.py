from jaxcca.linear._solution import MOST_DISTINCT as MOST_COMPONENTS  # noqa: F401  # forwarded
from jaxcca.linear._solution import repeated_shares as repeated_shares  # noqa: F401  # forwarded
from jaxcca.linear._solution import score_features as features  # noqa: F401  # forwarded
from jaxcca.linear._solution import unrepeated as unrepeated  # noqa: F401  # forwarded
