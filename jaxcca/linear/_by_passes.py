from jaxcca.linear._wide import converged_components as converged  # noqa: F401  # forwarded
