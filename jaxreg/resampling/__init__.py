"""The pairs and wild bootstraps."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential, map_vectorized
from jaxreg.backend.modes import is_tracing
from jaxreg.batching import count_chunks, map_in_chunks
from jaxreg.clusters import Clusters
from jaxreg.compiling import jit
from jaxreg.covariance import Sampling, leverage_gap
from jaxreg.distributions import critical_value, t_cdf
from jaxreg.estimate import fit_once
from jaxreg.frames import Library
from jaxreg.inference import Inference
from jaxreg.inputs import Request, as_clustering
from jaxreg.linalg import dot, t_dot
from jaxreg.messages import Message, Parameter
from jaxreg.precision import follows_input
from jaxreg.predictive import mask_biased_interval
from jaxreg.problem import counted_response, problem_on_device
from jaxreg.report import warn
from jaxreg.resampling.draws import HostSampler, derive_keys, draw_counts, draw_signs
from jaxreg.resampling.refits import Refitter
from jaxreg.results import Fit
from jaxreg.revisit import Visit, as_fitted, revisit
from jaxreg.status import InputError, Status
from jaxreg.tables import grid_frame, named_columns, refuse_batch
from jaxreg.threads import blas_threads_for
from jaxreg.tracing import Array, branch, is_traced, namespace, pytree, static


@pytree
class Bootstrap:
    """The refits. Statistics of a parameter use the replicates in which it is not NaN.

    Attributes:
        params: (replicates, *fit.params.shape). NaN where a refit failed, or where its resample
            does not identify the parameter.
        status: (replicates,) The `Status` of each refit.
    """

    params: Array
    status: Array
    terms: tuple[str, ...] = static()
    _is_joint: bool = static(default=False)
    _is_penalized: Array | None = None  # broadcasts against the fit's `params`
    _cluster_count: Array | None = None

    @property
    def _axis(self) -> int:
        return self.status.ndim - 1

    @property
    @follows_input
    def stderr(self) -> Array:
        deviations, is_known = _center_known(self.params, self._axis)
        count = is_known.sum(self._axis)
        return xp.sqrt(xp.where(count > 1, (deviations**2).sum(self._axis) / (count - 1), np.nan))

    @property
    @follows_input
    def cov(self) -> Array:
        """Of each pair of parameters, for each target, as in `Fit.cov`."""
        if self._axis:
            return map_vectorized(lambda one: one.cov, self)
        shape = self.params.shape[1:]
        draws = self.params.reshape(len(self.params), shape[0], -1)
        draws = draws.reshape(len(draws), -1, 1) if self._is_joint else draws

        def one_target(draws: Array) -> Array:
            deviations, is_known = _center_known(draws, 0)
            count = t_dot(is_known, is_known)
            return xp.where(count > 1, t_dot(deviations, deviations) / (count - 1), np.nan)

        cov = xp.moveaxis(map_vectorized(one_target, xp.moveaxis(draws, 2, 0)), 0, 2)
        return cov if len(shape) == 2 and not self._is_joint else cov.reshape(shape * 2)

    @follows_input
    def conf_int(self, level: Any = 0.95, *, allow_bias: bool = False) -> Array:
        """Percentile intervals: a last axis holds their two ends.

        With G clusters the percentiles are widened to match Student's t on G − 1 degrees of
        freedom (the expanded percentile interval).

        Args:
            allow_bias: Return the intervals of a penalized fit, as in `Fit.conf_int`. Every
                replicate has the penalty's bias, so resampling does not remove it.
        """
        return self._compute_interval(level, allow_bias, is_strict=True)

    def _compute_interval(self, level: Any, allow_bias: bool, is_strict: bool) -> Array:
        """Unless `is_strict`, the intervals of a penalized fit are NaN and raise no error."""
        if self._axis:
            return map_vectorized(lambda one: one._compute_interval(level, allow_bias, False), self)
        critical_value(level, np.inf)  # checks the level
        tails = xp.stack([1 - level, 1 + level]) / 2
        if (count := self._cluster_count) is not None:
            width = critical_value(level, count - 1) * xp.sqrt(count / (count - 1))
            tails = t_cdf(xp.stack([-width, width]), np.inf)
        is_missing = xp.isnan(self.params).all(0)  # NumPy would warn of such a parameter
        draws = xp.where(is_missing[None], 0, self.params)
        interval = xp.moveaxis(namespace(draws, tails).nanquantile(draws, tails, axis=0), 0, -1)
        interval = xp.where(is_missing[..., None], np.nan, interval).astype(draws.dtype)
        if allow_bias or self._is_penalized is None:
            return interval
        return mask_biased_interval(interval, self._is_penalized, strict=is_strict)

    def to_frame(self, *, library: Library = "pandas") -> Any:
        """`params`: a row for each replicate, and column of `coef`, and a column for each term."""
        refuse_batch(self, self._axis)
        replicates, _, *targets = map(range, self.params.shape)
        axes = {"replicate": replicates, "column": targets[0] if targets else None}
        return grid_frame(axes, named_columns(self.terms, np.moveaxis(self.params, 1, 0)), library)

    def __repr__(self) -> str:
        return f"Bootstrap({self.status.shape[-1]} replicates, stderr={self.stderr})"


def _center_known(draws: Array, axis: int) -> tuple[Array, Array]:
    """The deviations from the mean of the draws that are not NaN, and 1 for those; else both 0."""
    is_missing = xp.isnan(draws)
    is_known = (~is_missing).astype(draws.dtype)
    mean = xp.where(is_missing, 0, draws).sum(axis, keepdims=True) / is_known.sum(
        axis, keepdims=True
    )
    return xp.where(is_missing, 0, draws - mean), is_known


@follows_input
def bootstrap(
    fit: Fit,
    X: Any,
    y: Any = None,
    replicates: int = 1000,
    *,
    method: str = "pairs",
    seed: Any = 0,
    weights: Any = None,
    offset: Any = None,
    clusters: Any = None,
) -> Bootstrap:
    """Refit the model, with its penalty, on resampled data. Memory does not grow with `replicates`.

    Args:
        X: With `y`, `weights` and `offset`, the data of the fit. A formula fit takes its table.
        method: "pairs" draws rows with replacement. "wild", for linear fits, keeps X and gives the
            residuals random signs, after dividing each by √(1 − leverage) unless it has a cluster.
        seed: An integer or a JAX key. More replicates extend the same sequence.
        clusters: (n,) Labels; rows that share one are drawn, or change sign, together.

    Examples:
        >>> x = np.arange(30.0)
        >>> y = x + np.cos(x)
        >>> jaxreg.bootstrap(jaxreg.ols(x, y), x, y, 200, method="wild").params.shape
        (200, 2)
    """
    if method not in ("pairs", "wild"):
        raise ValueError(f'method is {method!r}; choose "pairs" or "wild".')
    if not isinstance(replicates, Integral) or replicates < 2:
        raise ValueError(f"replicates is {replicates!r}; pass a whole number from 2 up.")
    X, y, extras = as_fitted(fit, X, y, weights=weights, offset=offset, clusters=clusters)
    clusters = extras.pop("clusters")
    request, visit, inference = revisit("bootstrap", fit, X, y, **extras)
    if method == "wild" and not fit._has_dispersion:
        raise ValueError(
            'Residuals can be added only to the y of a linear fit; use method="pairs".'
        )
    if clusters is None and inference.cov_type == "cluster":
        raise InputError(
            "The fit had clusters, and does not keep them; pass clusters= again.",
            parameter="clusters",
        )
    problem = replace(problem_on_device(request.problem), origin=request.problem.origin)
    n = len(problem.y)
    groups = Clusters(xp.arange(n), n)
    if clusters is not None:
        groups = _as_one_way_clusters(clusters, problem.weights)
    request = replace(request, problem=problem)
    wild = _wild_parts(visit, inference, clusters is None) if method == "wild" else None
    lam = fit.lam if is_traced(fit.lam) else np.asarray(fit.lam)
    if is_tracing() or xp.has_jax_array(jax.tree.leaves((problem, visit))):
        keys = derive_keys(seed, np.arange(replicates))
        params, status = _resample_vectorized(request, lam, keys, groups, wild, fit)
    else:
        with blas_threads_for(problem.X):
            sampler, refitter = HostSampler(seed, groups, problem.weights), Refitter(request, lam)
            if wild is None:
                params, status = _join_chunks(refitter.run_pairs(sampler, replicates))
            else:  # X does not change, so neither do the identified params
                params, status = _join_chunks(refitter.run_wild(sampler, replicates, *wild))
                params = np.where(fit._is_identified, params, np.nan)
    is_penalized = fit._per_param(~fit._is_classical)
    cluster_count = None if clusters is None else groups.are_counted(problem.weights).sum()
    result = Bootstrap(
        params * visit.mark, status, fit.terms, fit._classes > 1, is_penalized, cluster_count
    )
    if not is_traced(result):
        _report(result, fit)
    return result


def _as_one_way_clusters(labels: Any, weights: Array) -> Clusters:
    clustering = as_clustering(labels, weights)
    if len(clustering.names) > 1:
        raise InputError(
            Message(
                "bootstrap resamples one cluster variable, but ",
                Parameter("clusters"),
                f" has {len(clustering.names)}. For multiway clustering use fit.conf_int().",
            )
        )
    return clustering.partitions[0]


def _join_chunks(chunks: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    params, status = zip(*chunks, strict=True)
    return np.concatenate(params), np.concatenate(status)


def _resample_vectorized(
    request: Request,
    lam: Array,
    keys: Array,
    groups: Clusters,
    wild: tuple[Array, Array] | None,
    fit: Fit,
) -> tuple[Array, Array]:
    """The params and status under `vmap`. `wild` is from `_wild_parts`, or None for pairs."""
    problem = request.problem

    def run_replicate(key: Array) -> tuple[Array, Array]:
        if wild is None:
            counts = draw_counts(key, groups, problem.weights)
            drawn = replace(problem, weights=problem.weights * counts)
        else:
            signs = draw_signs(key, groups, problem.weights)
            drawn = replace(problem, y=wild[0] + wild[1] * signs[:, None])
        return _refit(replace(request, problem=drawn), lam)

    size = 6 * problem.y.size + (3 * problem.X.size if wild is None else 0)
    size += (fit._classes > 1) * 3 * fit.params.size**2
    closure = problem, lam, wild, groups
    return map_in_chunks(run_replicate, [keys], count_chunks(len(keys), size), closure)


def _refit(request: Request, lam: Array) -> tuple[Array, Array]:
    fit = fit_once(request, lam, Sampling(None, "classical"), refine=False)

    def identified() -> Array:
        return xp.where(fit._is_identified, fit.params, np.nan)

    params = branch(fit.status != Status.RANK_DEFICIENT, lambda: fit.params, identified)
    return xp.where(fit.converged, params, np.nan), fit.status


@jit(2)
def _wild_parts(visit: Visit, inference: Inference, is_rescaled: bool) -> tuple[Array, Array]:
    """The fitted values, with the offset, and the errors whose signs are drawn."""
    errors = counted_response(visit.problem)[0] - visit.eta
    if is_rescaled:
        lengths = map_sequential(
            lambda F: (dot(visit.rows, F) ** 2).sum(1), inference.covariance.factor
        )
        # A row of leverage 1 has no residual to speak of.
        errors = errors * xp.nan_to_num(leverage_gap(visit.terms.curvatures * lengths.T) ** -0.5)
    return visit.eta + visit.problem.offset, errors


def _report(result: Bootstrap, fit: Fit) -> None:
    status, is_missing = np.asarray(result.status), np.isnan(result.params)
    is_lost = (is_missing & np.asarray(fit._is_identified)).reshape(len(status), -1).any(axis=1)
    if is_lost.any():
        commonest = Status(int(np.bincount(status[is_lost]).argmax()))
        cause = commonest.message
        if commonest == Status.RANK_DEFICIENT:
            cause = "Their resamples are rank deficient, as when a rare category is not drawn."
        warn(
            f"{is_lost.sum():,} of {len(status):,} replicates have NaN params. The statistics "
            f"leave those out, and so may understate the spread. {cause}"
        )
