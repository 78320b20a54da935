from jaxcca.data.tables.forms import Labelled as Labelled  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import is_anndata as is_anndata  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import is_annotated as is_annotated  # noqa: F401  # forwarded
from jaxcca.data.tables.forms import without_anndata as in_memory  # noqa: F401  # forwarded
