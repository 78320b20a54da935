from jaxcca.linear._wide import Problem as Problem  # noqa: F401  # forwarded
from jaxcca.linear._wide import FEW_COMPONENTS as FEW_COMPONENTS  # noqa: F401  # forwarded
from jaxcca.linear._wide import default_ridges as default_ridges  # noqa: F401  # forwarded
