from jaxcca.data.tables.missing import has_rows as has_rows  # noqa: F401  # forwarded
