from jaxcca.linear.functions import diagonal_cca as diagonal_cca  # noqa: F401  # forwarded
