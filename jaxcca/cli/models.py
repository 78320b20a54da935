"""`jaxcca models`."""


def models() -> None:
    """List the models that --model accepts."""
    from jaxcca.fitting.zoo import registry

    for name, entry in registry().items():
        print(f"{name:<15} {entry.description}")
