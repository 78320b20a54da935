from jaxcca.data.tables.ids import is_id_name as is_id_name  # noqa: F401  # forwarded
from jaxcca.data.tables.ids import has_labels as has_labels  # noqa: F401  # forwarded
from jaxcca.data.tables.ids import as_text as as_text  # noqa: F401  # forwarded
from jaxcca.data.tables.ids import shared_ids as shared_ids  # noqa: F401  # forwarded
from jaxcca.data.tables.ids import aligned as aligned  # noqa: F401  # forwarded
