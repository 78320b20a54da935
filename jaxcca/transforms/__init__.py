"""Fitted maps of rows. Each function fits one, and the result maps rows when it is called."""

from jaxcca.transforms._erasing import erase, erase_by_moments
from jaxcca.transforms._given import given_features
from jaxcca.transforms._scaling import standardize
from jaxcca.transforms._transform import Transform
from jaxcca.transforms._whitening import whiten

__all__ = ["Transform", "erase", "erase_by_moments", "given_features", "standardize", "whiten"]
