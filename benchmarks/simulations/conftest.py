"""The simulations share these fixtures with the tests."""

from tests.conftest import command, data_folder

__all__ = ["command", "data_folder"]
