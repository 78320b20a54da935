from jaxcca.fitting.result import with_diagnostics as with_diagnostics  # forwarded
from jaxcca.fitting.solving import needs_float64 as needs_float64  # forwarded
