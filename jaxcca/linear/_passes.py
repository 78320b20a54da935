from jaxcca.linear._products import streamed as streamed  # noqa: F401  # forwarded
