from jaxcca.transforms.scaling import SAMPLE as SAMPLE  # noqa: F401  # forwarded
from jaxcca.transforms.scaling import WIDTH as WIDTH  # noqa: F401  # forwarded
from jaxcca.transforms.scaling import default_ridge as default_ridge  # noqa: F401  # forwarded
from jaxcca.transforms.scaling import whiten as whiten  # noqa: F401  # forwarded
