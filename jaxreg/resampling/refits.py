"""The refits of concrete data on a CPU. They share the full fit's basis wherever that is sound."""

from collections.abc import Iterator

import numpy as np

from jaxreg import core
from jaxreg.covariance import Sampling
from jaxreg.design import weighted_gram
from jaxreg.estimate import build_path, finish_fit, narrow_lams
from jaxreg.inference import infer
from jaxreg.inputs import Request
from jaxreg.lapack import cholesky
from jaxreg.linalg import dot, t_dot
from jaxreg.objective import Rows
from jaxreg.problem import Problem, mean_lam
from jaxreg.reduction import Reduced, reduce
from jaxreg.report import map_warnings
from jaxreg.resampling.draws import HostSampler
from jaxreg.response import Response, respond
from jaxreg.solution import solve_reduced
from jaxreg.solvers.closed_form import solve_normal_equations
from jaxreg.status import Status
from jaxreg.tracing import Array, Deferred, replace

_CHUNK_SIZE = 2**19  # elements in the draws, the responses or the params of one chunk
# A resample shares the basis only if it keeps this share of the variance in every direction. Its
# Gram matrix then has full rank, and is at most about a digit worse conditioned than the full one.
_MIN_VARIANCE_RATIO = 0.05


def _split_replicates(replicates: int, problem: Problem) -> Iterator[np.ndarray]:
    size = max(_CHUNK_SIZE // (max(problem.X.shape) * problem.y.shape[1]), 1)
    return (np.arange(first, min(first + size, replicates)) for first in range(0, replicates, size))


def _replace_response(reduced: Reduced, response: Response) -> Reduced:
    return replace(
        reduced,
        level=response.level,
        scale=response.scale,
        resolution=response.scale * np.sqrt(dot(response.shares, response.shares)),
        total_weight=response.total_weight,
        null=response.null,
        status=np.maximum(reduced.status, response.status),
    )


class Refitter:
    """The problem of a fit, reduced and solved once for all its replicates."""

    def __init__(self, request: Request, lam: np.ndarray) -> None:
        problem = request.problem
        self._request, self._lam = request, narrow_lams(lam, problem.dtype)
        self._grid = self._lam.reshape(1, -1)
        is_direct = request.settings.solver == "closed_form"
        self._reduced = reduce(problem, self._grid, keep_rows=True, is_direct=is_direct)
        assert self._reduced.rows is not None
        self._rows = self._reduced.rows
        self._reduced = replace(self._reduced, rows=None) if is_direct else self._reduced
        self._solution = core.solve(
            problem, self._grid, request.tol, request.settings, self._reduced
        )[0]

    def _convert_params(self, params: np.ndarray, status: np.ndarray) -> np.ndarray:
        """From the core's params (replicates, targets, p + 1) to those of a `Fit`."""
        solution = replace(self._solution, params=params, status=status)
        lams = np.full(len(params), self._lam.max())
        return build_path(self._request, lams, solution, self._reduced.shift, Deferred(None)).params

    def run_wild(
        self, sampler: HostSampler, replicates: int, fitted: np.ndarray, errors: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the params and status of each chunk, which is one fit with many targets.

        Args:
            fitted, errors: (n, targets) The fitted values include the offset.
        """
        request, problem = self._request, self._request.problem
        row_count, target_count = fitted.shape
        fitted, offset = fitted - problem.offset, np.zeros((row_count, 1), problem.dtype)
        for chunk in _split_replicates(replicates, problem):
            signs = sampler.draw_signs(chunk).astype(problem.dtype)
            y = (fitted.T + errors.T * signs[:, None]).reshape(-1, row_count).T
            drawn = replace(problem, y=y, offset=offset)
            response = respond(replace(drawn, X=None))
            cross = t_dot(response.shares[:, None] * response.y, self._rows.Z)
            reduced = replace(_replace_response(self._reduced, response), cross=cross)
            grid = np.tile(self._grid, len(chunk)) if self._grid.size > 1 else self._grid
            solution = core.solve(drawn, grid, request.tol, request.settings, reduced)[0]
            status = np.repeat(solution.status, len(chunk))
            params = self._convert_params(
                solution.params.reshape(len(chunk), target_count, -1), status
            )
            if (
                status[0] > Status.RANK_DEFICIENT
            ):  # the status of a chunk is that of its worst target
                for index, columns in enumerate(np.split(y, len(chunk), axis=1)):
                    params[index], status[index] = self._refit(replace(drawn, y=columns))
            yield params, status

    def run_pairs(
        self, sampler: HostSampler, replicates: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the params and status of each chunk."""
        problem, can_share_basis = self._request.problem, self._can_share_basis()
        full_params = self._solution.params[0]
        if not problem.family.is_quadratic and self._solution.status[0] <= Status.RANK_DEFICIENT:
            intercept = full_params[:, 0] - dot(full_params[:, 1:], self._reduced.shift)
            problem = replace(problem, init=np.column_stack([intercept, full_params[:, 1:]]))
        for chunk in _split_replicates(replicates, problem):
            weights = problem.weights * sampler.draw_counts(chunk).astype(problem.dtype)
            shared = [self._solve_in_basis(row) if can_share_basis else None for row in weights]
            filled = [result or (full_params, Status.OK) for result in shared]
            status = np.array([result[1] for result in filled], np.int32)
            params = self._convert_params(np.array([result[0] for result in filled]), status)
            for index, result in enumerate(shared):
                if result is None:
                    drawn = replace(problem, weights=weights[index])
                    params[index], status[index] = self._refit(drawn)
            yield params, status

    def _can_share_basis(self) -> bool:
        """Whether the basis and the penalty in it are valid for other weights.

        float32 needs the error estimate of its own basis, and the multinomial solvers' bounds
        assume centered columns.
        """
        problem = self._request.problem
        return bool(
            problem.dtype == np.float64
            and self._solution.status[0] == Status.OK
            and not (problem.is_wide or problem.firth or problem.family.is_joint)
            and not (problem.penalty.standardize and self._lam.any())
        )

    def _solve_in_basis(self, weights: np.ndarray) -> tuple[np.ndarray, int] | None:
        """The core's params and the status; None if the resample needs a basis of its own."""
        request, full, rows = self._request, self._reduced, self._rows
        kept, total_weight = np.flatnonzero(weights), weights.sum()
        Z, shares = rows.Z.take(kept, axis=0), weights[kept] / total_weight
        gram = weighted_gram(Z, shares) + np.diag(~full.basis.active)
        if not np.isfinite(cholesky(gram - _MIN_VARIANCE_RATIO * full.gram)[-1, -1]):
            return None
        reduced = replace(full, gram=gram)
        if request.settings.solver == "closed_form":
            cross = t_dot(shares[:, None] * rows.y.take(kept, axis=0), Z)
            lams = mean_lam(full.family, self._grid, total_weight)
            params = full.basis.to_params(solve_normal_equations(reduced, lams, cross[None])[0])
            params[:, 0] += full.level
            return params, Status.OK
        y, offset = rows.y[kept], rows.offset[kept]
        response = respond(
            replace(request.problem, X=None, y=y, weights=weights[kept], offset=offset)
        )
        reduced = replace(
            _replace_response(reduced, response),
            rows=Rows(Z, response.y, response.shares, response.offset, None, full.family),
            start=self._solution.theta[0],  # type: ignore[index]
        )
        solution = solve_reduced(reduced, self._grid, request.tol, request.settings)[0]
        status = solution.status[0]
        return (solution.params[0], status) if status in (Status.OK, Status.SEPARATED) else None

    def _refit(self, problem: Problem) -> tuple[np.ndarray, Array]:
        """A `Fit`'s params and status. Inference runs only to find the unidentified params."""
        request = replace(self._request, problem=problem)
        solved = core.solve(problem, self._grid, request.tol, request.settings)
        if solved[0].status[0] != Status.RANK_DEFICIENT:
            fit = finish_fit(request, self._lam, *solved, None, infer)
            return np.where(fit.converged, fit.params, np.nan), fit.status
        with map_warnings(lambda _: None):  # of standard errors
            fit = finish_fit(request, self._lam, *solved, Sampling(None, "classical"), infer)
        return np.where(fit._is_identified, fit.params, np.nan), fit.status
