from jaxcca.fitting.planning import fit_transforms as fit_transforms  # forwarded
from jaxcca.fitting.planning import given_transform as given_transform  # forwarded
