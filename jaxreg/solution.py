"""From a reduced problem to coefficients and a verdict for each λ."""

from functools import partial

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential
from jaxreg.basis import Kernel
from jaxreg.compiling import jit, run_compiled
from jaxreg.linalg import divide, epsilon, norm
from jaxreg.problem import is_valid_lam, mean_lam
from jaxreg.reduction import Reduced
from jaxreg.sharding import mesh_of, on_each_device, readable
from jaxreg.solvers import descent, sweep
from jaxreg.solvers.closed_form import solve_normal_equations
from jaxreg.solvers.model import ACCURACY, Outcome, Settings, relative_size
from jaxreg.solvers.separation import separating_direction
from jaxreg.solvers.tasks import has_dense_hessian, make_task, repays_compilation, rough_settings
from jaxreg.status import Status
from jaxreg.tracing import Array, branch, pytree, replace, select

# For sweeps and descent, and for one fit by Newton's method, whose further digits come cheaply.
_DEFAULT_TOL = {np.dtype(np.float64): (5e-8, 1e-10), np.dtype(np.float32): (2e-5, 2e-5)}


@pytree
class Solution:
    """The fits at L values of λ. Only `params` and `theta` count joint classes as targets.

    Attributes:
        params: (L, targets, p + 1) See `Problem`. Meaningless where `status` is a failure.
        theta: (L, targets, k + 1) The same in the reduced coordinates; None for least squares
            that is factored.
        intercept: (L, targets) NaN unless it is known to more digits than `params` would give.
        loss: (L, targets) The mean loss, or NaN unless it is known without a pass over the rows.
        rough_loss: (L, targets) The mean loss, to about 1e-7 of the objective.
        is_unique: (L, targets).
        is_faint: (L, targets) A wide least-squares fit's λ is positive, but near the rounding.
        status, n_iter: (L,).
        history: (L, steps) The stated objective, or (L, 0).
    """

    params: Array
    theta: Array | None
    intercept: Array
    loss: Array
    rough_loss: Array
    is_unique: Array
    is_faint: Array
    status: Array
    n_iter: Array
    history: Array


def solver_lams(reduced: Reduced, lams: Array) -> Array:
    """`lams` on the solvers' scale, with a harmless value in place of invalid ones."""
    return mean_lam(reduced.family, xp.where(is_valid_lam(lams), lams, 1), reduced.total_weight)


@jit()
def input_status(data_status: Array, lams: Array) -> Array:
    """(L,) For `lams` (L, 1) or (L, targets)."""
    invalid = xp.maximum(data_status, int(Status.INVALID_LAM))
    return xp.where(is_valid_lam(lams).all(axis=1), data_status, invalid)


def solve_reduced(
    reduced: Reduced, lams: Array, tol: Array, settings: Settings
) -> tuple[Solution, Array]:
    """Solve at `lams`, (L, 1) or (L, targets). A negative `tol` asks for the default.

    Also returns the size (2, p) of each coefficient in a separating direction, at λ = 0 and at
    λ > 0, or zeros.
    """
    guide, rough = reduced.guide, rough_settings(reduced, settings)
    if guide is None:  # zeros, so that one compilation serves both cases
        classes = len(reduced.level) if reduced.family.is_joint else 1
        guide = np.zeros((len(lams), classes, len(reduced.gram)), lams.dtype)
    else:
        reduced = replace(reduced, guide=None)

    def attempt(earlier: Solution | None, settings: Settings, is_rough: bool) -> tuple:
        arguments = reduced, lams, tol, guide, earlier, settings, is_rough
        if repays_compilation(reduced, len(lams)):
            solution, is_clear = run_compiled(_attempt, *arguments)
        else:
            solution, is_clear = _attempt(*arguments)
        return readable(solution), is_clear

    solution, is_clear = attempt(None, rough or settings, rough is not None)
    if rough is not None:
        rest = replace(settings, max_iter=settings.max_iter - rough.max_iter)
        first = solution, is_clear
        solution, is_clear = branch(is_clear, lambda: first, lambda: attempt(first[0], rest, False))
    directions = np.zeros((2, len(reduced.shift)), lams.dtype)
    if reduced.family.is_quadratic or (reduced.rows and reduced.rows.prior):
        return solution, directions
    return branch(
        is_clear, lambda: (solution, directions), lambda: _find_separation(reduced, lams, solution)
    )


@jit(5, 6)
def _attempt(
    reduced: Reduced,
    lams: Array,
    tol: Array,
    guide: Array,
    earlier: Solution | None,
    settings: Settings,
    is_rough: bool,
) -> tuple[Solution, Array]:
    """Also returns whether all λ are settled. Devices that do not share the rows share the λ."""
    solve = partial(_solve, settings=settings, is_rough=is_rough)
    if (mesh := mesh_of(lams)) and not (reduced.rows and mesh_of(reduced.rows.Z)):
        solution = on_each_device(solve, mesh, (lams, guide, earlier), (reduced, tol))
    else:
        solution = solve(lams, guide, earlier, reduced, tol)
    # Negative curvature at any λ means that the loss is not convex: set NOT_CONVEX for all.
    if not reduced.family.is_vetted:
        status, dent = solution.status, np.int32(Status.NOT_CONVEX)
        is_tried = input_status(reduced.status, lams) == Status.OK
        solution = replace(
            solution, status=xp.where((status == dent).any() & is_tried, dent, status)
        )
    return solution, settings.solver == "closed_form" or ~_is_unsettled(solution.status).any()


def _solve(
    lams: Array,
    guide: Array,
    earlier: Solution | None,
    reduced: Reduced,
    tol: Array,
    settings: Settings,
    is_rough: bool,
) -> Solution:
    """After an `earlier` attempt, it takes up only the λ that were left unsettled."""
    basis, targets = reduced.basis, 1 if reduced.family.is_joint else len(reduced.level)
    status = input_status(reduced.status, lams)
    wanted = status == int(Status.OK)
    lams = solver_lams(reduced, lams)
    each_lam = xp.broadcast_to(lams, (len(lams), targets))
    unknown = xp.full(each_lam.shape, np.nan, lams.dtype)
    tol = xp.where(tol < 0, _DEFAULT_TOL[lams.dtype][_is_lone(reduced, lams, settings)], tol)

    starts = None
    if earlier is not None:
        assert earlier.theta is not None
        is_hopeless = make_task(reduced, 0, tol).is_vanishing(earlier.rough_loss[:, 0], lams[:, 0])
        is_tried = earlier.status != Status.INVALID_DATA
        wanted = wanted & (~is_tried | (_is_unsettled(earlier.status) & ~is_hopeless))
        starts = select(is_tried, earlier.theta, np.nan * earlier.theta)

    if settings.solver == "closed_form":
        theta = solve_normal_equations(reduced, lams, reduced.cross[None])
        value = xp.maximum(reduced.scale[None] ** 2 - xp.vecdot(theta, reduced.cross[None]), 0)
        zeros = xp.zeros(each_lam.shape, np.int32)
        found = Outcome(theta, value, zeros, zeros, value[..., None][..., : int(settings.history)])
    else:

        def solve_target(target: Array) -> Outcome:
            choices = {"is_rough": is_rough, "is_automatic": settings.solver == "auto"}
            task = make_task(reduced, target, tol, **choices, lam_count=len(lams))
            arguments = task, each_lam[:, target], wanted, settings
            if settings.solver == "gradient_descent":
                return descent.solve(*arguments)
            own = jax.tree.map(lambda a: a.reshape(len(lams), -1, len(task.start)), (guide, starts))
            return sweep.solve(*arguments, *jax.tree.map(lambda a: a[:, target % a.shape[1]], own))

        if targets == 1:
            found = jax.tree.map(lambda a: a[:, None], solve_target(0))
        else:
            found = map_sequential(solve_target, xp.arange(targets))
            found = jax.tree.map(lambda a: a.swapaxes(0, 1), found)
        found = replace(found, theta=found.theta.reshape(len(lams), -1, len(basis.penalty)))

    def each_loss(array: Array) -> Array:
        return array.reshape(len(lams), targets, -1)

    penalties = each_loss(basis.penalty[None, None] * found.theta**2).sum(-1)
    rough_loss = found.value - each_lam * penalties
    is_exact = settings.solver == "closed_form"
    loss = loss_from_moments(reduced, found.theta, rough_loss, 5e-13) if is_exact else unknown
    params = xp.at(basis.to_params(found.theta))[..., 0].add(reduced.level[None])
    is_unique = xp.where(each_lam > 0, basis.unique[1], basis.unique[0])
    verdict = xp.maximum(found.status, xp.where(is_unique, 0, int(Status.RANK_DEFICIENT)))
    is_spoilt = ~each_loss(xp.isfinite(params)).all(-1)
    if params.dtype == np.float32:
        is_spoilt = is_spoilt | ~(
            _basis_error(reduced, found.theta, each_lam) <= ACCURACY[params.dtype]
        )
    verdict = xp.where(is_spoilt, xp.maximum(verdict, int(Status.PRECISION)), verdict)
    status = xp.where(wanted, verdict.max(axis=1), status).astype(np.int32)
    history = found.history.sum(axis=1) / mean_lam(reduced.family, 1, reduced.total_weight)
    theta = None if reduced.family.is_quadratic and not reduced.is_matrix_free else found.theta
    is_faint = xp.zeros_like(is_unique)
    if reduced.family.is_quadratic and len(basis.penalty) <= len(reduced.shift):
        is_penalized = basis.penalty > 0
        logs = xp.log(xp.where(is_penalized, basis.penalty, 1))
        typical = xp.exp(logs.sum() / is_penalized.sum(dtype=logs.dtype))
        is_faint = (each_lam > 0) & (each_lam * typical < epsilon(params) / ACCURACY[params.dtype])
    is_unique = is_unique | ~wanted[:, None]
    solution = Solution(
        params,
        theta,
        unknown,
        loss,
        rough_loss,
        is_unique,
        is_faint,
        status,
        found.n_iter.max(axis=1),
        history,
    )
    if earlier is not None:
        spent = replace(solution, n_iter=solution.n_iter + earlier.n_iter)
        solution = select(wanted, spent, earlier)
    return solution


def _is_lone(reduced: Reduced, lams: Array, settings: Settings) -> bool:
    return len(lams) == 1 and settings.solver != "gradient_descent" and not reduced.is_matrix_free


def loss_from_moments(reduced: Reduced, theta: Array, loss: Array, tolerance: float) -> Array:
    """`loss`, which came from the moments, or NaN if the subtractions have cost too many digits."""
    size = reduced.scale[None] ** 2 + (theta**2).sum(-1)
    rounding = (epsilon(theta) + reduced.basis.blur.max()) * size
    return xp.where(rounding <= tolerance * loss, loss, np.nan)


def _basis_error(reduced: Reduced, theta: Array, lams: Array) -> Array:
    """A generous estimate of the relative error that rounding in the basis leaves in θ."""
    basis, stiffness = reduced.basis, 2 * lams / reduced.curvature
    damping = 1 + stiffness[..., None] * basis.penalty[None, None]
    resolution = reduced.resolution[None, :, None]
    # Noise in a column correlates by chance with the residuals, and shifts the fitted values.
    blur, units = basis.blur[None, None], basis.units
    error = (
        basis.active[None, None] * (blur * resolution + norm(blur * theta)[..., None] / 4) / damping
    )
    dropped = xp.where(basis.doubt > 0, basis.doubt * resolution[..., 0] / stiffness, 0)
    error, theta, floor, units, blur = (
        xp.broadcast_to(a, theta.shape).reshape(*lams.shape, -1)
        for a in (error, theta, resolution / damping, units, blur)
    )
    astray = dropped[:, : lams.shape[1]]
    if len(basis.penalty) <= len(reduced.shift) and not isinstance(basis.source, Kernel):
        # Noise in each column turns a wide basis that has been formed.
        astray = astray + 2 * len(reduced.shift) ** 0.5 * norm(blur * units * theta)
    return 2 * relative_size(error, theta, floor, units[0, 0]) + divide(astray, norm(units * theta))


def _is_unsettled(status: Array) -> Array:
    return ((status >= Status.MAX_ITER) & (status <= Status.DIVERGED)) | (
        status == Status.NOT_FINITE
    )


@jit()
def _find_separation(reduced: Reduced, lams: Array, solution: Solution) -> tuple[Solution, Array]:
    """Mark the unconverged fits whose unpenalised columns separate the classes."""
    assert solution.theta is not None
    task, is_penalised = make_task(reduced, 0, 0.0), lams[:, 0] > 0
    unsettled = _is_unsettled(solution.status) & (reduced.status == Status.OK)
    free = xp.stack([task.active, task.active & (task.penalty == 0)])
    cases = xp.stack([unsettled & ~is_penalised, unsettled & is_penalised])
    guesses = solution.theta[cases.argmax(1)].reshape(2, -1)
    search = partial(separating_direction, task, can_search=has_dense_hessian(reduced))
    directions = map_sequential(lambda case: search(*case), (free, cases.any(1), guesses))
    is_separated = unsettled & directions.any(axis=1)[is_penalised.astype(int)]
    status = xp.where(is_separated, int(Status.SEPARATED), solution.status)
    by_class = task.rows.centred(directions).reshape(2, task.rows.classes, -1)
    return replace(solution, status=status), norm(reduced.basis.to_params(by_class)[..., 1:], 1)
