"""Check the shapes and options of a call, and pose its problem.

Values are checked by the core, which works under `jit`; `report` puts its findings into words.
"""

from dataclasses import replace
from numbers import Integral
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import xp
from jaxreg.clusters import Clustering, Clusters, build_clustering, number_clusters
from jaxreg.compiling import jit
from jaxreg.covariance import COV_TYPES, Sampling
from jaxreg.families import BINOMIAL
from jaxreg.family import Family
from jaxreg.frames import (
    Formula,
    NamedMatrix,
    check_indexes,
    column_names,
    in_column_order,
    is_frame,
)
from jaxreg.labels import Labels, as_labels, encode
from jaxreg.limits import refuse_oversized
from jaxreg.messages import Message, Parameter, Row
from jaxreg.operands import as_design, as_matrix, as_operand, typical_row
from jaxreg.options import ROW_OPTIONS, FitOptions, Options, SolverName
from jaxreg.penalties import Penalty
from jaxreg.precision import as_numbers, working_dtype
from jaxreg.problem import Problem, aligned_with_rows, least_lam
from jaxreg.routes import choose_route, factored, is_too_large_to_factor
from jaxreg.sharding import mesh_of, readable
from jaxreg.solvers.model import DEFAULT_MAX_ITER, Settings
from jaxreg.status import InputError
from jaxreg.tracing import (
    Array,
    detach,
    is_staging,
    is_traced,
    least_of_lanes,
    namespace,
    pytree,
    static,
)
from jaxreg.views import Stored

MAX_INFERENCE_COLUMNS = 1000  # of inference="auto"
MAX_CLUSTER_VARIABLES = 8  # k variables take 2^k - 1 passes over the rows
MAX_JOINT_PARAMS = 8000  # of whatever needs a matrix over the parameters of all the classes


@pytree
class Request:
    """A checked call. `y_origin` is to y what `Problem.origin` is to X."""

    problem: Problem
    settings: Settings = static()
    tol: Array
    y_origin: np.ndarray
    labels: Labels | None
    names: tuple[str, ...] | None = static()
    has_targets: bool = static()
    has_offset: bool = static()
    has_weights: bool = static()
    responses: tuple[str, ...] | None = static(default=None)
    formula: Formula | None = static(default=None)


def as_shaped(name: str, value: Any, reason: str, *shapes: tuple[int | None, ...]) -> Array:
    """`value` as numbers of one of the `shapes`, in which None is any size from 1 up."""
    array = as_numbers(name, value)
    for shape in shapes:
        if len(shape) == array.ndim and all(
            size == expected or (expected is None and size > 0)
            for size, expected in zip(array.shape, shape, strict=True)
        ):
            return array
    allowed = " or ".join(dict.fromkeys(str(shape).replace("None", "any") for shape in shapes))
    problem = f" has shape {array.shape}, but {reason}; pass shape {allowed}."
    raise InputError(Message(Parameter(name), problem))


def as_lams(lams: Any) -> Array:
    lams = as_shaped("lams", lams, "it is a list of at least one λ, such as [1.0]", (None,))
    return readable(lams)


def as_weights(weights: Any, n: int) -> Array:
    return np.ones(n) if weights is None else as_shaped("weights", weights, f"X has {n} rows", (n,))


def counted_weights(X: Any, weights: Any, n: int) -> Array:
    """With 0 for the rows that a formula has dropped."""
    weights = as_weights(weights, n)
    if isinstance(X, NamedMatrix) and X.is_dropped is not None:
        return namespace(weights).where(X.is_dropped, 0, weights)
    return weights


def as_penalty(
    p: int, factor: Any = None, tikhonov: Any = None, standardize: bool = False
) -> Penalty:
    if factor is not None and tikhonov is not None:
        raise InputError(
            "Pass penalty_factor or tikhonov, not both; scale the columns of tikhonov instead."
        )
    reason = f"X has {p} columns"
    return Penalty(
        None if factor is None else as_shaped("penalty_factor", factor, reason, (p,)),
        None if tikhonov is None else as_shaped("tikhonov", tikhonov, reason, (None, p)),
        bool(standardize),
    )


def _as_init(init: Any, p: int, targets: tuple[int, ...]) -> Array:
    init = as_shaped("init", init, f"X has {p} columns", (p, *targets), (p + 1, *targets))
    init = init.reshape(len(init), -1).T
    return xp.pad(init, ((0, 0), (p + 1 - init.shape[1], 0)))


def _settings(family: Family, options: Options, is_matrix_free: bool = False) -> Settings:
    solver: str = options.get("solver", "auto")
    optimizer, max_iter = options.get("optimizer"), options.get("max_iter")
    history = bool(options.get("history", False))
    if solver not in get_args(SolverName):
        reason = f" is {solver!r}; choose one of {get_args(SolverName)}."
        raise InputError(Message(Parameter("solver"), reason))
    if solver == "closed_form" and not family.is_quadratic:
        raise InputError('This model has no closed form; use solver="auto" or "newton".')
    if optimizer is not None:
        if solver not in ("auto", "gradient_descent"):
            raise InputError(
                f'solver={solver!r} takes no optimizer; use solver="gradient_descent".'
            )
        if not hasattr(optimizer, "update"):
            raise InputError(
                f"optimizer is {optimizer!r}; pass an optax optimiser such as optax.adam(0.1)."
            )
        solver = "gradient_descent"
    if solver == "auto" and family.is_quadratic and not is_matrix_free:
        solver = "closed_form"
    if max_iter is None or solver == "closed_form":
        max_iter = DEFAULT_MAX_ITER[solver]
    elif not isinstance(max_iter, Integral) or not 0 <= max_iter < 2**31 - 1:
        reason = f" is {max_iter!r}; pass a whole number from 0 to 2**31 - 2."
        raise InputError(Message(Parameter("max_iter"), reason))
    return Settings(solver, int(max_iter), history, optimizer)


def _split_label_columns(labels: Any) -> list[Any]:
    """Split (n, k) labels into columns without converting them to a common dtype."""
    if is_frame(labels):
        if hasattr(labels, "iloc"):
            return [labels.iloc[:, index] for index in range(labels.shape[1])]
        return [labels[name] for name in labels.columns]
    if np.ndim(labels) == 1:
        return [labels]
    if isinstance(labels, list | tuple):
        return [list(column) for column in zip(*labels, strict=True)]
    return [labels[:, index] for index in range(labels.shape[1])]


def _encode_label_column(labels: Any, weights: Array, parameter: str, name: Any) -> Array:
    if is_traced(labels):
        return number_clusters(jnp.asarray(labels)).index
    subject = Message(Parameter(parameter), "" if name is None else f" (column {name!r})")
    if hasattr(labels, "isna") or hasattr(labels, "is_null"):
        # NumPy would convert an integer column with a null to float64, which merges large ids.
        is_null = np.asarray(labels.isna() if hasattr(labels, "isna") else labels.is_null())
        if is_null.any():
            labels = np.where(is_null, np.array(None), np.array(labels.to_list(), object))
    labels, is_counted = as_labels(subject, labels, detach(weights))
    if (is_missing := is_counted & (labels != labels)).any():
        row = Row(int(np.argmax(is_missing)))
        message = Message(subject, " is missing in row ", row)
        raise InputError(message + ". Drop the row, or give it weight 0.", column=name)
    if is_counted.any() and (labels[is_counted] == labels[is_counted][0]).all():
        message = subject + " holds one label; at least two clusters are needed."
        raise InputError(message, column=name)
    return number_clusters(labels).index


def encode_cluster_labels(labels: Any, weights: Array, parameter: str = "clusters") -> Array:
    """Validate cluster labels and return integer codes of shape (n, k), each below n.

    Args:
        labels: (n,) or (n, k) labels of any type: an array, a list, a series or a dataframe.
        weights: (n,) A row of weight 0 may have a missing label.
        parameter: The argument's name, for error messages.

    Returns:
        A NumPy array, or a tracer if `labels` is traced.
    """
    row_count = len(weights)
    is_traced_list = isinstance(labels, list | tuple) and is_traced(labels)
    labels = jnp.asarray(labels) if is_traced_list else labels
    shape = tuple(np.shape(labels))
    if len(shape) not in (1, 2) or shape[0] != row_count or 0 in shape:
        raise InputError(
            Message(
                Parameter(parameter),
                f" has shape {shape}, but X has {row_count} rows; pass one label per row, or "
                f"shape ({row_count}, k) for k cluster variables.",
            )
        )
    columns = _split_label_columns(labels)
    names = column_names(labels) or (range(len(columns)) if len(columns) > 1 else [None])
    codes = [
        _encode_label_column(column, weights, parameter, name)
        for column, name in zip(columns, names, strict=True)
    ]
    return namespace(codes).stack(codes, axis=1)


def as_clusters(labels: Any, weights: Array) -> Clusters:
    """Validate and number the `labels` (n,) of one cluster variable."""
    return as_clustering(labels, weights).partitions[0]


def as_clustering(labels: Any, weights: Array) -> Clustering:
    codes = encode_cluster_labels(labels, weights)
    if codes.shape[1] > MAX_CLUSTER_VARIABLES:
        raise InputError(
            Message(
                Parameter("clusters"),
                f" has {codes.shape[1]} columns, and the limit is {MAX_CLUSTER_VARIABLES}. "
                "Pass one column of labels per cluster variable, not indicator columns.",
            )
        )
    return build_clustering(codes, column_names(labels) or (None,) * codes.shape[1])


def as_cov_type(options: FitOptions) -> str:
    inference, clusters = options.get("inference", "auto"), options.get("clusters")
    cov_type = options.get("cov_type", "classical" if clusters is None else "cluster")
    if inference not in ("auto", True, False):
        reason = f' is {inference!r}; pass "auto", True or False.'
        raise InputError(Message(Parameter("inference"), reason))
    if str(cov_type).lower() not in COV_TYPES:
        reason = f" is {cov_type!r}; choose one of {COV_TYPES}."
        raise InputError(Message(Parameter("cov_type"), reason))
    cov_type = cov_type.lower()
    if (cov_type == "cluster") != (clusters is not None):
        pair = Message(Parameter("clusters"), " and ", Parameter("cov_type", '"cluster"'))
        raise InputError(pair + " go together; pass both or neither.")
    if not inference and cov_type != "classical":
        reason = f" is {cov_type!r}, but inference is False; drop one of them."
        raise InputError(Message(Parameter("cov_type"), reason))
    return cov_type


@jit(2)
def is_count_data(y: Array, weights: Array, has_classes: bool) -> Array:
    """Whether weight × y (n, k) holds integers, and so do the trials of a model of classes."""
    if not is_traced(y, weights) and (xp.rint(y) == y).all() & (xp.rint(weights) == weights).all():
        return np.True_
    weights = weights[:, None]

    def has_fraction(counts: Array, rounding: Array) -> Array:
        # The tolerance is relative, so that small rates do not pass as counts of 0.
        tolerance = xp.maximum(xp.minimum(1e-6 * counts, 1e-3), rounding * counts)
        # NaN passes, since the solver reports it.
        return ((xp.abs(counts - xp.rint(counts)) > tolerance) & (weights > 0)).any()

    rounding = 4 * np.finfo(y.dtype).eps
    is_fractional = has_fraction(weights * y, rounding * (weights != 1))
    return ~(is_fractional | has_fraction(weights, rounding)) if has_classes else ~is_fractional


def _is_likelihood(problem: Problem, has_counts: bool) -> Array:
    """Whether the loss is a log likelihood of this data: a bool, unless the data is traced."""
    family = problem.family
    if not family.is_vetted or family.has_dispersion:
        return family.is_vetted or bool(family.is_likelihood)
    if problem.census is not None:
        return has_counts
    with np.errstate(invalid="ignore"):
        is_count = is_count_data(*detach((problem.y, problem.weights)), family.has_classes)
    return is_count if is_traced(is_count) else bool(is_count)


def as_sampling(
    options: FitOptions, problem: Problem, lam: Array, has_counts: bool = True
) -> Sampling | None:
    """The inference that the options ask for, if any. A stream passes `has_counts`."""
    inference, clusters = options.get("inference", "auto"), options.get("clusters")
    cov_type = as_cov_type(options)
    n, p = problem.X.shape
    own = max(problem.classes - 1, 1)
    is_large = lam.size * own**2 * (p + 1) * (min(n, p) + 1) > (MAX_INFERENCE_COLUMNS + 1) ** 2
    if not inference or (inference == "auto" and is_large and cov_type == "classical"):
        return None
    remedy = "Pass inference=False, or use fewer columns."
    refuse_joint_matrix(problem, "The covariance", remedy)
    if inference != "auto" or cov_type != "classical":
        refuse_oversized("The covariance", p + 1, p + 1, lam.size * (2 if p > n else 10), remedy)
    if problem.classes > 1 and cov_type in ("hc2", "hc3"):
        reason = f"{cov_type} is not offered for more than two classes; use "
        raise InputError(Message(reason, Parameter("cov_type", '"hc1"'), "."))
    clustering = None if clusters is None else as_clustering(clusters, problem.weights)
    if cov_type == "classical" and "cov_type" in options:  # this declares a likelihood
        return Sampling(None, cov_type)
    is_likelihood = _is_likelihood(problem, has_counts)
    if is_likelihood is True:
        return Sampling(clustering, cov_type)
    if cov_type == "classical":
        cov_type = "auto" if is_traced(is_likelihood) else "hc1"
    return Sampling(clustering, cov_type, np.False_ if is_likelihood is False else is_likelihood)


def refuse_joint_matrix(problem: Problem, need: str, remedy: str) -> None:
    count = problem.classes * (problem.X.shape[1] + 1)
    if problem.classes > 1 and count > MAX_JOINT_PARAMS:
        raise InputError(
            f"{need} takes a matrix of {count:,}² numbers ({8e-9 * count**2:,.1f} GB); the limit "
            f"is {MAX_JOINT_PARAMS:,} for classes × columns. {remedy}"
        )


def with_factor(request: Request, need: str, remedy: str) -> Request:
    """For a `need` that products with X cannot meet."""
    problem, settings = request.problem, request.settings
    if not problem.is_matrix_free:
        return request
    settings = settings.with_factor(problem.family.is_quadratic)
    return replace(request, problem=factored(problem, need, remedy), settings=settings)


def for_lams(request: Request, lams: Array) -> Request:
    """Products alone need a penalty. Where a factor is cheap, a λ that is unknown gets one."""
    if not request.problem.is_matrix_free:
        return request
    lowest = least_of_lanes(least_lam(detach(lams))) if is_traced(lams) else np.min(lams)
    problem = request.problem
    is_cheap = not (problem.is_wide or is_too_large_to_factor(problem))
    if is_cheap if is_traced(lowest) else lowest == 0:
        remedy = Message("Use ", Parameter("lam"), " > 0, which needs only products.")
        return with_factor(request, Message("A fit at ", Parameter("lam"), " = 0"), remedy)
    return request


def for_edf(request: Request, with_edf: bool) -> Request:
    if not with_edf:
        return request
    refuse_joint_matrix(request.problem, "edf=True", "Leave it out.")
    return with_factor(request, "edf=True", "Leave it out.")


def _as_response(
    family: Family, y: Any, classes: Any, weights: Array
) -> tuple[Family, Array, Labels | None]:
    n, rows = len(weights), f"X has {len(weights)} rows"
    if not family.has_classes and classes is not None:
        raise InputError("classes is for logistic regression; this model's y holds numbers.")
    if family.is_quadratic:
        return family, as_shaped("y", y, rows, (n,), (n, None)), None
    if np.ndim(y) == 2 and np.shape(y)[0] == n and np.shape(y)[1] > 1:
        remedy = "Fit each column separately."
        if family.has_classes:
            remedy = (
                "For one-hot rows pass y.argmax(axis=1); for successes and failures, pass "
                "successes / trials with weights=trials."
            )
        reason = f" has shape {np.shape(y)}, but this model takes one column. "
        raise InputError(Message(Parameter("y"), reason, remedy))
    if np.shape(y) not in ((n,), (n, 1)):
        entry = "label" if family.has_classes else "number"
        message = f"y has shape {np.shape(y)}, but {rows}; pass one {entry} per row."
        raise InputError(message, parameter="y")
    if not family.has_classes:
        return family, as_numbers("y", y).reshape(n), None
    y, labels = encode(y, classes, detach(weights))
    if y.ndim > 1 and not family.is_joint:
        raise InputError(
            f'y has {y.shape[1]} classes, and "binomial" takes two; use "multinomial".'
        )
    return family if y.ndim > 1 else BINOMIAL, y, labels


def pose(
    family: Family,
    X: Any,
    y: Any,
    options: Options,
    classes: Any = None,
    firth: bool = False,
    needs_rows: bool = False,
) -> Request:
    """A joint family stands for any number of classes; two make it binomial.

    If the call `needs_rows`, X is an array whatever it came as.
    """
    settings, dtype = _settings(family, options), working_dtype()
    check_indexes(X=X, y=y, **{name: options.get(name) for name in ROW_OPTIONS})
    given, names, X = X, column_names(X), (as_design if needs_rows else as_matrix)(X)
    formula = given.formula if isinstance(given, NamedMatrix) else None
    responses = formula.responses if formula else column_names(y)
    n, p = X.shape
    if n == 0 or (p == 0 and not formula):  # a formula may ask for the intercept alone
        raise InputError(
            f"X has no {'rows' if n == 0 else 'columns'} (shape {X.shape}); pass at least one."
        )
    rows = f"X has {n} rows"
    weights = counted_weights(given, options.get("weights"), n)
    offset: Array = np.zeros(n)
    if is_traced(X) and mesh_of(X):  # each device would hold the whole of a constant
        offset = jnp.zeros(n, dtype)
        weights = jnp.ones(n, dtype) if options.get("weights") is None else weights
    X = X if needs_rows else as_operand(X, detach(weights))
    family, y, labels = _as_response(family, y, classes, weights)
    targets = y.shape[1:]
    has_offset = options.get("offset") is not None
    if has_offset and family.is_joint:
        reason = "each row needs one per class, since one for all would change nothing"
        offset = as_shaped("offset", options["offset"], reason, y.shape)
    elif has_offset:
        offset = as_shaped("offset", options["offset"], rows, (n,), y.shape)
    if firth and family.is_joint:
        reason = f" takes two classes, but y has {y.shape[1]}; use "
        raise InputError(Message(Parameter("firth", "True"), reason, Parameter("lam"), " > 0."))
    y, offset = y.reshape(n, -1), offset.reshape(n, -1)
    init = None if options.get("init") is None else _as_init(options["init"], p, targets)
    tol = np.array(-1.0)  # the solver's default
    if options.get("tol") is not None:
        tol = as_shaped("tol", options["tol"], "it is one number", ())
        if not is_traced(tol) and not np.asarray(tol) >= 0:
            raise InputError(Message(Parameter("tol"), f" is {tol}; pass a number from 0 up."))

    intercept = bool(options.get("intercept", True))
    origin, y_origin = np.zeros(p), np.zeros(y.shape[1])
    if dtype == np.float32 and intercept:
        if isinstance(X, np.ndarray | Stored) and X.dtype == np.float64:
            origin = typical_row(X, detach(weights))
            X = X - origin
        if family.is_quadratic and isinstance(y, np.ndarray) and y.dtype == np.float64:
            if isinstance(offset, np.ndarray):
                y, offset = y - offset, np.zeros_like(offset)
            y_origin = typical_row(y, detach(weights))
            y = y - y_origin
        if init is not None:
            init = xp.at(init)[:, 0].add((init[:, 1:] * origin[None]).sum(1) - y_origin)

    factor = in_column_order("penalty_factor", options.get("penalty_factor"), names)
    penalty = as_penalty(p, factor, options.get("tikhonov"), options.get("standardize", False))
    problem = Problem(
        None, y, weights, offset, origin, penalty, init, family, intercept, firth, dtype
    )
    problem = jax.tree.map(
        lambda leaf: (
            leaf if is_traced(leaf) or leaf.dtype == X.dtype else np.asarray(leaf, X.dtype)
        ),
        problem,
    )
    problem = choose_route(replace(problem, X=X), options.get("solver", "auto"))
    if problem.is_matrix_free:
        settings = _settings(family, options, is_matrix_free=True)
    if problem.penalty.tikhonov is not None:
        refuse_oversized("tikhonov", p, p, 8, "Use penalty_factor, or fewer columns.")
    return Request(
        problem if is_staging() else aligned_with_rows(problem),
        settings,
        tol.astype(dtype),
        y_origin,
        labels,
        names,
        bool(targets),
        has_offset,
        options.get("weights") is not None,
        responses,
        formula,
    )
