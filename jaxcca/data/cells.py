from jaxcca.data.tables.missing import Missing as Missing  # noqa: F401  # forwarded
from jaxcca.data.tables.missing import complete_rows as complete_rows  # noqa: F401  # forwarded
from jaxcca.data.tables.missing import take_rows as take  # noqa: F401  # forwarded
from jaxcca.data.inputs import count_rows as count_rows  # noqa: F401  # forwarded
