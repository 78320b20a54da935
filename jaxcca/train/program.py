from jaxcca.train.loop import Stretch as Stretch  # forwarded
from jaxcca.train.loop import run_epochs as run_epochs  # forwarded
