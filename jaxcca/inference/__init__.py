"""Is a correlation real, and how sure is it?"""

import lazy_loader

# `fit` needs the folds of this package, and its tests need `fit`, so the names load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
