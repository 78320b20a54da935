from jaxcca.linalg import Affine as Affine  # noqa: F401  # forwarded
from jaxcca._core.blocks import as_csr as as_csr  # noqa: F401  # forwarded
from jaxcca._core.blocks import by_chunks as by_chunks  # noqa: F401  # forwarded
from jaxcca._core.blocks import dense as dense  # noqa: F401  # forwarded
from jaxcca._core.blocks import row_chunks as row_chunks  # noqa: F401  # forwarded
from jaxcca._core.blocks import sparse_product as sparse_product  # noqa: F401  # forwarded
from jaxcca.transforms.transform import require_float32_suffices as require_float32_suffices  # noqa: F401  # forwarded
from jaxcca.transforms.transform import rounds_away as rounds_away  # noqa: F401  # forwarded
