"""Fits to data that comes in batches, in memory that does not grow with the rows.

`batches` is a function that yields (X, y) or (X, y, weights), and starts again at each call. The
results are those of the ordinary calls, as NumPy arrays in float64. See `docs/scale.md`.

Examples:
    >>> def batches():
    ...     yield [[0], [1], [2]], [1, 3, 5]
    ...     yield [[3]], [7]
    >>> print(jaxreg.stream.ridge(batches, lam=5.0).coef.round(6))
    [1.]
"""

from jaxreg.stream.calls import logistic, logistic_path, ols, ridge, ridge_cv, ridge_path

__all__ = ["logistic", "logistic_path", "ols", "ridge", "ridge_cv", "ridge_path"]
