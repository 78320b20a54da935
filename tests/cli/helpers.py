"""What the tests of the commands and of the readers share."""

import json


def correlations(command, line):
    """Run `jaxcca fit` with these arguments, and return its correlations on the training rows."""
    return json.loads(command(f"fit {line} --json").out)["correlations"]
