from jaxcca.inference.correlations import fisher as fisher  # noqa: F401  # forwarded
