"""The keyword options of the public calls."""

from typing import Any, Literal, TypedDict

SolverName = Literal["auto", "closed_form", "newton", "gradient_descent"]
ROW_OPTIONS: Any = ("weights", "offset", "clusters", "cv_groups")  # those with one entry per row


class Options(TypedDict, total=False):
    """The keyword options of every fit. `docs/fitting.md` has the details.

    Attributes:
        weights: (n,) Precisions for linear models, and repeats for others; 0 deletes the row.
        offset: (n,) Added to the linear predictor; (n, k) for one per target or class.
        intercept: Whether to fit one (the default). It is never penalised.
        standardize: Penalise on the scale of each column's standard deviation.
        penalty_factor: (p,) The penalty is λ Σ fⱼ coefⱼ²; 0 leaves a column free.
        tikhonov: (m, p) The penalty is λ ‖L coef‖².
        solver: "auto", "closed_form", "newton" or "gradient_descent".
        optimizer: Any optax optimiser, for gradient descent.
        init: Coefficients to start from: (p,), or (p + 1,) with the intercept first.
        tol: The relative step at which iterative solvers stop.
        max_iter: Their limit on steps.
        history: Keep the objective at each step, as `loss_history`.
    """

    weights: Any
    offset: Any
    intercept: bool
    standardize: bool
    penalty_factor: Any
    tikhonov: Any
    solver: SolverName
    optimizer: Any
    init: Any
    tol: Any
    max_iter: int | None
    history: bool


class FitOptions(Options, total=False):
    """The further options of a single fit. `docs/inference.md` has the details.

    Attributes:
        inference: Whether to compute standard errors and so on. "auto" does, up to 1,000 columns.
        cov_type: "classical", "hc0" to "hc3", or "cluster".
        clusters: (n,) A label for each row, or (n, k) for multiway clustering; an array, a series
            or a dataframe. It implies `cov_type="cluster"`.
    """

    inference: bool | Literal["auto"]
    cov_type: str
    clusters: Any


class CVOptions(FitOptions, total=False):
    """The further options of a choice of λ. `docs/selection.md` has the details.

    Attributes:
        scoring: For logistic models "log_loss", "brier", "error_rate" or, of two classes, "auc".
            For other families "deviance" or "squared_error" may replace the default, the loss.
        seed: Shuffles a number of folds. It is 0 by default, so that results repeat.
        cv_groups: (n,) A label for each row, which a splitter is given as its `groups`.
    """

    scoring: str | None
    seed: int | None
    cv_groups: Any


def check_names(options: Any, kind: type) -> None:
    known = kind.__annotations__
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"Unknown option {unknown[0]!r}; the options are {', '.join(known)}.")
