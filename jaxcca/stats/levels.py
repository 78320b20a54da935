from jaxcca.stats.whitening import ManyLevels as ManyLevels  # noqa: F401  # forwarded
