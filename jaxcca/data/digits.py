"""The handwritten digits that scikit-learn bundles, as two views and a confound."""

import numpy as np


def digit_halves() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """1,797 handwritten digits of 8 × 8 pixels, with no download.

    Returns:
        The left halves and the right halves, each with 32 columns; and each digit as a one-hot row.
    """
    from sklearn.datasets import load_digits  # slow to import, and seldom needed

    digits = load_digits()
    left, right = (half.reshape(len(half), -1) for half in np.split(digits.images, 2, axis=2))
    return left, right, np.eye(10)[digits.target]
