"""Fitted maps of rows. Each function fits one, and the result maps rows when it is called."""

import lazy_loader

# `given_features` needs `jaxcca.confounds`, which needs the other transforms, so the names load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
