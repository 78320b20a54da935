from jaxcca.confounds.adjusting import Trial as Trial  # forwarded
