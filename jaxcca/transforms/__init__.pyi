from .erasing import erase as erase
from .erasing import erase_by_moments as erase_by_moments
from .given import given_features as given_features
from .scaling import standardize as standardize
from .scaling import whiten as whiten
from .transform import Transform as Transform
