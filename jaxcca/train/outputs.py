from jaxcca.train.validation import encode as encode  # forwarded
