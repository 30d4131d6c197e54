"""What a path keeps in order to say how fit is traded for size along λ."""

from dataclasses import replace

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_sequential,
)
from jaxreg.compiling import jit
from jaxreg.influence import linearise
from jaxreg.joint import of_target
from jaxreg.linalg import dot, dot_t, epsilon
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem, column_summary, counted_response, problem_on_device, shares_of
from jaxreg.reduction import Reduced, reduce
from jaxreg.solution import Solution, loss_from_moments, solver_lams
from jaxreg.solvers.closed_form import solve_normal_equations
from jaxreg.spectrum import Spectrum, decompose
from jaxreg.status import NoInferenceError
from jaxreg.tracing import (
    Array,
    branch,
    detach,
    is_staging,
    is_traced,
    pytree,
    zero_with_unknown_derivative,
)


@pytree
class Tradeoff:
    """Attributes:
    scale: (p,) On which each column is penalised.
    zero: Added to what has no known derivative.
    """

    penalty: Penalty
    scale: Array
    zero: Array

    def edf(self) -> Array:
        raise NotImplementedError

    def deviance(self) -> Array:
        raise NotImplementedError


@pytree
class Measured(Tradeoff):
    """Measured on the rows: `traces` (L,) and `deviances` (L, targets)."""

    traces: Array | None
    deviances: Array

    def edf(self) -> Array:
        if self.traces is None:
            raise NoInferenceError(
                "This path has edf only if it is made with edf=True; for ridge, with "
                'solver="closed_form".'
            )
        return self.traces + self.zero

    def deviance(self) -> Array:
        return self.deviances + self.zero


@pytree
class Quadratic(Tradeoff):
    """That of least squares, which follows from the reduced problem when it is asked for.

    Attributes:
        lams: (L,) On the solvers' scale.
        least_loss: (targets,) The mean loss at the least of them, or at 0 if there is no `gram`.
    """

    gram: Array | None
    cross: Array
    diagonal: Array
    unused: Array
    total_weight: Array
    lams: Array
    least_loss: Array

    def _spectrum(self) -> tuple[Spectrum, Array]:
        """Also returns the penalty's share of each direction's curvature, at the least λ."""
        spectrum = decompose(*detach((self.gram, self.diagonal, self.lams.min())))
        return spectrum, (spectrum.anchor * spectrum.rates).clip(max=1)[None]

    def edf(self) -> Array:
        spectrum, held = self._spectrum()
        return ((1 - held) * spectrum.shrinkage(self.lams)[0]).sum(1) - self.unused + self.zero

    def deviance(self) -> Array:
        spectrum, held = self._spectrum()
        lost = spectrum.shrinkage(self.lams)[1]
        rise = dot_t(lost * ((1 - held) * lost + 2 * held), spectrum.rotate(self.cross) ** 2)
        return self.total_weight * (self.least_loss[None] + rise) + self.zero


def measure_tradeoff(
    problem: Problem,
    lams: Array,
    reduced: Reduced | None,
    solution: Solution | None,
    with_edf: bool,
) -> Tradeoff:
    """Least squares that is factored needs no `solution`."""
    if is_traced(problem) or is_staging() or problem.X.dtype != problem.dtype:
        problem = problem_on_device(problem)
    fixed, fixed_lams, solution = detach((problem, lams, solution))
    reduced = reduced or reduce(fixed, fixed_lams, keep_rows=with_edf)
    scale = reduced.columns.scale
    if problem.penalty.standardize and is_traced(problem.X, problem.weights):
        scale = column_summary(problem, reduced.shift)[3]
    if not problem.family.is_quadratic or reduced.is_matrix_free:
        assert solution is not None
        deviances = _deviances(replace(fixed, X=None), solution.rough_loss)
        traces = _traces(reduced, solution.theta, fixed_lams) if with_edf else None
        zero = zero_with_unknown_derivative((problem, lams))
        return Measured(problem.penalty, scale, zero, traces, deviances)

    scaled, params, loss, is_known, unused = _least_fit(replace(reduced, rows=None), lams)

    def from_rows() -> Array:
        eta = design.project(fixed.X, fixed.weights, reduced.shift, params.T, problem.dtype)
        return _mean_square(replace(fixed, X=None), reduced.level, eta)

    return Quadratic(
        problem.penalty,
        scale,
        zero_with_unknown_derivative(problem),
        None if reduced.is_orthonormal else reduced.gram,
        reduced.cross,
        reduced.basis.penalty,
        unused,
        reduced.total_weight,
        scaled,
        loss if params is None else branch(is_known, lambda: loss, from_rows),
    )


@jit()
def _least_fit(reduced: Reduced, lams: Array) -> tuple[Array, ...]:
    basis, lams = reduced.basis, solver_lams(reduced, lams)
    unused = (~basis.active).sum()
    if reduced.is_orthonormal:
        return lams, None, xp.zeros_like(reduced.scale), True, unused
    least = xp.stop_gradient(lams.min(keepdims=True))[None]
    theta = solve_normal_equations(reduced, least, reduced.cross[None])
    explained = (theta * (reduced.cross[None] + least * basis.penalty[None, None] * theta)).sum(-1)
    loss = reduced.scale[None] ** 2 - explained
    loss = loss_from_moments(reduced, theta, loss, epsilon(loss) ** 0.5)[0]
    return lams, basis.to_params(theta[0]), loss, ~xp.isnan(loss).any(), unused


@jit()
def _mean_square(problem: Problem, level: Array, eta: Array) -> Array:
    return dot(shares_of(problem.weights), (counted_response(problem)[0] - level[None] - eta) ** 2)


@jit()
def _deviances(problem: Problem, loss: Array) -> Array:
    least = dot(shares_of(problem.weights), problem.family.least_loss(counted_response(problem)[0]))
    has_deviance = problem.family.has_deviance(counted_response(problem)[0]).all()
    least = xp.where(has_deviance, least, np.nan)
    least = least if problem.census is None else problem.census.least_loss[None]
    return (
        2
        * problem.family.likelihood_scale
        * problem.weights.sum()
        * (loss - least[None]).clip(min=0)
    )


@jit()
def _traces(reduced: Reduced, theta: Array, lams: Array) -> Array:
    assert reduced.rows is not None
    rows, basis = of_target(reduced.rows), reduced.basis

    def trace(lane: tuple[Array, Array]) -> Array:
        eta, stiffness = rows.times(lane[0].ravel()) + rows.offset, 2 * lane[1] * basis.penalty
        return linearise(rows, eta, xp.diag(stiffness), basis.active).edf

    return map_sequential(trace, (theta, lams))
