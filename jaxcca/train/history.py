from jaxcca.train.runs import Epoch as Epoch  # forwarded
from jaxcca.train.validation import History as History  # forwarded
from jaxcca.train.validation import describe as describe  # forwarded
