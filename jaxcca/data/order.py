from jaxcca.data.tables.order import require_same_order as require_same_order  # noqa: F401  # forwarded
