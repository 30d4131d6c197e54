"""scikit-learn's L2 linear models, fitted by jaxreg. `docs/sklearn.md` has the differences.

Each is a subclass of its namesake, with the same parameters, that replaces `fit`.

Examples:
    >>> from jaxreg.sklearn import Ridge
    >>> model = Ridge(alpha=5.0).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> print(model.coef_.round(6), model.fit_.edf.round(6))
    [1.] 1.5
"""

from jaxreg.sklearn.classifiers import LogisticRegression, LogisticRegressionCV
from jaxreg.sklearn.regressors import LinearRegression, Ridge, RidgeCV

__all__ = ["LinearRegression", "LogisticRegression", "LogisticRegressionCV", "Ridge", "RidgeCV"]
