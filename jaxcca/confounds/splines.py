from jaxcca.confounds.terms import Factor as Factor  # forwarded
from jaxcca.confounds.terms import Levels as Levels  # forwarded
from jaxcca.confounds.terms import Spline as Spline  # forwarded
from jaxcca.confounds.terms import Terms as Terms  # forwarded
