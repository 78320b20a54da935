from jaxcca.encoders.encoder import MLP as MLP  # forwarded
from jaxcca.encoders.encoder import flat as flat  # forwarded
