from jaxcca.train.optimizer import ROUND as ROUND  # forwarded
from jaxcca.train.optimizer import Options as Options  # forwarded
from jaxcca.train.optimizer import Schedule as Schedule  # forwarded
from jaxcca.train.optimizer import patience_for_any_gain as patience_for_any_gain  # forwarded
