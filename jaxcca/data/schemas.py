from jaxcca.data.inputs import Schemas as Schemas  # noqa: F401  # forwarded
