from jaxcca.inference.correlations import fisher as fisher  # forwarded
