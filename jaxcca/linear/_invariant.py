from jaxcca.linear.invariant import invariant_cca as invariant_cca  # noqa: F401  # forwarded
