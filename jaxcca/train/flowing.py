from jaxcca.train.batches import Flowing as Flowing  # forwarded
