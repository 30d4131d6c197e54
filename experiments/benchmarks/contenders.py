"""One way each to go from NumPy arrays to the rows of `Workload.reference`.

λ comes in falling order. A contender is built from a tolerance, which does its imports;
calling it is what is timed.
"""

import shutil
import subprocess
import tempfile
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np


def _jaxreg_call(model, suffix=""):
    import jax.numpy as jnp

    import jaxreg

    own = jaxreg.Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta)
    family = {"poisson": "poisson", "own_loss": own}.get(model)
    if family is None:
        return getattr(jaxreg, ("ridge" if model == "ridge" else "logistic") + suffix)
    return lambda X, y, lams: getattr(jaxreg, "glm" + suffix)(X, y, family, lams)


def _class_by_class(coef):
    coef = np.asarray(coef)
    return coef.swapaxes(1, -1).reshape(len(coef), -1)


def jaxreg_path(model, tol):
    path = _jaxreg_call(model, "_path")
    return lambda X, y, lams: _class_by_class(path(X, y, lams).coef)


def jaxreg_vmap(model, tol):
    import jax

    jax.config.update("jax_enable_x64", True)
    fit = _jaxreg_call(model)
    return lambda X, y, lams: _class_by_class(jax.vmap(lambda lam: fit(X, y, lam).coef)(lams))


def sklearn_poisson(solver, tol):
    from sklearn.linear_model import PoissonRegressor

    warnings.simplefilter("ignore")

    def run(X, y, lams):
        model = PoissonRegressor(solver=solver, tol=tol, warm_start=True, max_iter=10_000)
        return np.array([model.set_params(alpha=2 * lam).fit(X, y).coef_.copy() for lam in lams])

    return run


def sklearn_logistic(solver, tol):
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore")  # accuracy is measured, whatever the solver thinks of it

    def run(X, y, lams):
        model = LogisticRegression(solver=solver, tol=tol, warm_start=True, max_iter=10_000)
        return np.array(
            [model.set_params(alpha=2 * lam * len(y)).fit(X, y).coef_.flatten() for lam in lams]
        )

    return run


def sklearn_ridge(tol):
    from sklearn.linear_model import Ridge

    # One copy of y per λ lets scikit-learn share a Gram matrix among them: its fastest sweep.
    return lambda X, y, lams: (
        Ridge(lams, solver="cholesky").fit(X, np.tile(y[:, None], len(lams))).coef_
    )


def glum(model, tol):
    from glum import GeneralizedLinearRegressor

    warnings.simplefilter("ignore")

    def run(X, y, lams):
        family = {"ridge": "normal", "logistic": "binomial"}.get(model, model)
        alphas = lams / len(y) if model == "ridge" else 2 * lams
        path = GeneralizedLinearRegressor(
            family=family,
            alpha=alphas,
            alpha_search=True,
            l1_ratio=0,
            gradient_tol=tol,
            max_iter=1000,
        )
        return path.fit(X, y).coef_path_

    return run


def glmnet(model, tol):
    """Returns the time that R measured too, which leaves out starting R and passing the data."""

    def run(X, y, lams):
        # glmnet's Gaussian family scales y to unit variance, and λ with it.
        family, lambdas = (
            ("gaussian", lams * y.std() / len(y)) if model == "ridge" else ("binomial", 2 * lams)
        )
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "numbers")
            np.concatenate([X.ravel(order="F"), y, lambdas]).tofile(file)
            script = Path(__file__).with_name("glmnet.R")
            subprocess.run(
                ["Rscript", script, file, family, *map(str, (*X.shape, len(lams), tol))],
                check=True,
                capture_output=True,
            )
            seconds, *coef = np.fromfile(file)
        return np.reshape(coef, (-1, X.shape[1])), seconds

    return run


def numpy_gram(tol):
    """The least that any ridge sweep must do. It gives no coefficients."""

    def run(X, y, lams):
        np.linalg.eigh(X.T @ X)

    return run


def jaxreg_fit(model, tol):
    import jaxreg

    def run(X, y, lams):
        fit = (jaxreg.ols if model == "ols" else jaxreg.logistic)(X, y)
        return np.array([fit.params, fit.stderr])

    return run


def jaxreg_many(is_jitted, tol):
    import jax

    import jaxreg

    jax.config.update("jax_enable_x64", True)

    def one(X, y):
        fit = jaxreg.logistic(X, y)
        return jax.numpy.stack([fit.params, fit.stderr])

    many = jax.jit(jax.vmap(one)) if is_jitted else jax.vmap(one)
    return lambda X, y, lams: np.asarray(many(X, y)).reshape(-1, X.shape[-1] + 1)


def statsmodels(name, settings, tol):
    import statsmodels.api as sm

    def one(X, y):
        A = np.column_stack([np.ones(len(y)), X])
        fit = getattr(sm, name)(y, A, hasconst=True).fit(
            **settings, **({"tol": tol} if tol else {})
        )
        return np.array([fit.params, fit.bse])

    return lambda X, y, lams: (
        one(X, y) if X.ndim == 2 else np.concatenate(list(map(one, X, y, strict=True)))
    )


def sklearn_logit(tol):
    """It gives no standard errors."""
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore")

    def run(X, y, lams):
        fit = LogisticRegression(alpha=0, solver="newton-cholesky", tol=tol).fit(X, y)
        return np.r_[fit.intercept_, fit.coef_[0]][None]

    return run


def jaxreg_choice(model, tol):
    from sklearn.model_selection import KFold, StratifiedKFold

    import jaxreg

    def approximate(X, y, lams):
        jaxreg.logistic_cv(X, y, lams)  # its scores are not those of five folds

    return {
        "loo": lambda X, y, lams: jaxreg.ridge_cv(X, y, lams).fit.coef[None],
        "targets": lambda X, Y, lams: (
            jaxreg.ridge_cv(X, Y, lams, KFold(5), per_target=True).fit.coef.T
        ),
        "logistic_cv": lambda X, y, lams: jaxreg.logistic_cv(X, y, lams, StratifiedKFold(5)).scores[
            :, None
        ],
        "alo": approximate,
    }[model]


def sklearn_loo(mode, tol):
    from sklearn.linear_model import RidgeCV

    return lambda X, y, lams: RidgeCV(lams, gcv_mode=mode).fit(X, y).coef_[None]


def himalaya(tol):
    from himalaya.ridge import RidgeCV

    return lambda X, Y, lams: RidgeCV(lams, fit_intercept=True, cv=5).fit(X, Y).coef_.T


def sklearn_logistic_cv(solver, tol):
    from sklearn.linear_model import LogisticRegressionCV

    warnings.simplefilter("ignore")

    def run(X, y, lams):
        alphas = 2 * lams * 0.8 * len(y)  # so that each fold has the same objective
        options = {"solver": solver, "tol": tol, "max_iter": 10_000, "scoring": "neg_log_loss"}
        model = LogisticRegressionCV(alphas=alphas, cv=5, **options)
        return -model.fit(X, y).scores_.mean(axis=0).reshape(-1, 1)

    return run


def has_glmnet():
    command = ["Rscript", "-e", "library(glmnet)"]
    return (
        bool(shutil.which("Rscript"))
        and subprocess.run(command, capture_output=True).returncode == 0
    )


def contenders(model):
    """name -> (builder, tolerances from loose to tight)."""
    decades = [10.0**-k for k in range(6, 14)]
    logit = (partial(statsmodels, "Logit", {"disp": False}), [1e-3, 1e-4, *decades])
    choice = {"jaxreg": (partial(jaxreg_choice, model), [None])}
    if model == "loo":
        return choice | {
            f"RidgeCV {mode}": (partial(sklearn_loo, mode), [None]) for mode in ("svd", "eigen")
        }
    if model == "targets":
        return choice | {"himalaya": (himalaya, [None])}
    if model == "logistic_cv":
        return (
            choice
            | {"jaxreg, approximate leave-one-out": (partial(jaxreg_choice, "alo"), [None])}
            | {
                f"LogisticRegressionCV {solver}": (
                    partial(sklearn_logistic_cv, solver),
                    [1e-4, 1e-5, *decades],
                )
                for solver in ("newton-cholesky", "newton-cg", "lbfgs")
            }
        )
    if model == "many":
        return {
            "jaxreg vmap": (partial(jaxreg_many, False), [None]),
            "jaxreg jit(vmap)": (partial(jaxreg_many, True), [None]),
            "statsmodels loop": logit,
        }
    if model == "logit":
        return {
            "jaxreg": (partial(jaxreg_fit, model), [None]),
            "scikit-learn newton-cholesky": (sklearn_logit, [1e-4, 1e-5, *decades]),
            "statsmodels": logit,
        }
    if model == "ols":
        return {"jaxreg": (partial(jaxreg_fit, model), [None])} | {
            f"statsmodels {method}": (partial(statsmodels, "OLS", {"method": method}), [None])
            for method in ("pinv", "qr")
        }
    found = {
        "jaxreg path": (partial(jaxreg_path, model), [None]),
        "jaxreg vmap": (partial(jaxreg_vmap, model), [None]),
    }
    if model == "own_loss":
        return found | {"built-in family": (partial(jaxreg_path, "logistic"), [None])}
    if model == "sparse":
        return found | {
            f"scikit-learn {solver}": (partial(sklearn_logistic, solver), decades)
            for solver in ("newton-cg", "lbfgs", "sag")
        }
    if model == "poisson":
        for solver in ("newton-cholesky", "lbfgs"):
            found[f"scikit-learn {solver}"] = (
                partial(sklearn_poisson, solver),
                [1e-4, 1e-5, *decades],
            )
    elif model == "ridge":
        found["NumPy Gram + eigh"] = (numpy_gram, [None])
        found["scikit-learn cholesky"] = (sklearn_ridge, [None])
    else:
        for solver in ("newton-cholesky", "newton-cg", "lbfgs"):
            found[f"scikit-learn {solver}"] = (partial(sklearn_logistic, solver), decades)
    if model != "multinomial" and find_spec("glum"):
        found["glum"] = (partial(glum, model), decades)
    if model in ("ridge", "logistic"):
        found["glmnet"] = (partial(glmnet, model), [10.0**-k for k in range(12, 27, 2)])
    return found
