from jaxcca.inference.importances import ColumnProbe as Tables  # noqa: F401  # forwarded
