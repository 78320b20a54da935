from jaxcca.linear.functions import iterative_cca as iterative_cca  # noqa: F401  # forwarded
