from jaxcca.train.loop import compiled_epoch as compiled_epoch  # forwarded
from jaxcca.train.loop import run_epoch as run_epoch  # forwarded
