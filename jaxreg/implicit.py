"""The one derivative rule. At the minimum ∇f = 0, so d params = −H⁻¹ d(∇f), whatever the solver."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxreg import batching
from jaxreg.least_norm import least_norm
from jaxreg.linalg import divide
from jaxreg.problem import Problem, mean_lam, objective, problem_on_device, total_penalty
from jaxreg.reduction import Reduced, reduce
from jaxreg.solution import Solution, solver_lams
from jaxreg.solvers.closed_form import solve_normal_equations
from jaxreg.solvers.tasks import make_task
from jaxreg.tracing import Array, detach, is_staging, is_traced


def attach(
    solution: Solution, shift: Array, problem: Problem, lams: Array, reduced: Reduced | None
) -> Array:
    """`solution.params`, as a function of `problem` and `lams` that is differentiable to any order.

    `reduced` saves reducing the problem again, if it is at hand.
    """
    if not _reads_rows(problem, reduced):
        problem = replace(problem, X=None)
    leaves, structure = jax.tree.flatten((solution, shift, problem, lams))
    # Concrete leaves are not arguments, so X goes to the device only if a derivative is taken.
    constants = [None if is_traced(leaf) else leaf for leaf in leaves]

    arguments = [leaf for leaf in leaves if is_traced(leaf)]
    if is_staging():  # custom_jvp rejects a vmap over a NumPy array that no operation has touched
        arguments = lax.optimization_barrier(arguments)
    return _minimiser(_Fixed(structure, constants, reduced), *arguments)


@dataclass(frozen=True, eq=False)
class _Fixed:
    """The concrete part of (solution, shift, problem, lams); `constants` is None elsewhere."""

    structure: Any
    constants: list[Array | None]
    reduced: Reduced | None

    def rebuild(self, arguments: Any, *, are_tangents: bool = False) -> Any:
        own = iter(arguments)
        leaves = [
            next(own) if constant is None else None if are_tangents else constant
            for constant in self.constants
        ]
        return jax.tree.unflatten(self.structure, leaves)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimiser(fixed: _Fixed, *arguments: Array) -> Array:
    return jnp.asarray(fixed.rebuild(arguments)[0].params)


@partial(_minimiser.defjvp, symbolic_zeros=True)
def _(fixed: _Fixed, arguments: Any, tangents: Any) -> tuple[Array, Array]:
    solution, shift, problem, lams = fixed.rebuild(arguments)
    tangents = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents]
    moves = fixed.rebuild(tangents, are_tangents=True)[2:]
    params = _minimiser(fixed, *arguments)
    is_light = problem.X is None and problem.weights.dtype == problem.dtype
    inputs = problem if is_light else problem_on_device(problem), lams
    return params, _tangent(params, solution, shift, inputs, moves, fixed.reduced)


def _reads_rows(problem: Problem, reduced: Reduced | None) -> bool:
    """If only λ moves and the loss's Hessian is constant, only the penalty has a derivative."""
    if reduced is None or is_traced(problem, reduced) or not problem.family.is_quadratic:
        return True
    return not (problem.penalty.is_plain or np.all(np.asarray(reduced.basis.unique)))


def partial_jvp(function: Any, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    """`function(inputs)` and its tangent; a tangent of None holds its input fixed."""
    leaves, structure = jax.tree.flatten(inputs)
    moves = structure.flatten_up_to(tangents)  # type: ignore[attr-defined]
    moving = [index for index, move in enumerate(moves) if move is not None]

    def restricted(*values: Array) -> Array:
        changed = dict(zip(moving, values, strict=True))
        return function(
            jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    return jax.jvp(restricted, [leaves[i] for i in moving], [moves[i] for i in moving])


@jax.custom_jvp
def _is_differentiated(tree: Any) -> Array:
    """1 if any enclosing transformation differentiates with respect to `tree`, else 0."""
    return jnp.zeros((), jax.tree.leaves(tree)[0].dtype)


@_is_differentiated.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    one = jnp.ones((), jax.tree.leaves(primals)[0].dtype)
    return one, jnp.zeros_like(one)


@jax.jit
def _tangent(
    params: Array,
    solution: Solution,
    shift: Array,
    inputs: tuple[Problem, Array],
    tangents: tuple[Problem, Array],
    reduced: Reduced | None,
) -> Array:
    problem, lams = inputs = lax.optimization_barrier(inputs)
    shift, transform = lax.stop_gradient(shift), None
    if problem.firth:
        transform = (reduced or reduce(*detach(inputs), keep_rows=False)).basis.transform

    def gradient(params: Array, inputs: tuple[Problem, Array] = inputs) -> Array:
        if reduced and problem.X is None:  # `solve` has the rest of the Hessian
            return jax.grad(total_penalty)(params, *inputs, reduced.columns.scale)
        return jax.grad(objective)(params, *inputs, shift, transform)

    def is_moving(part: Callable[[Problem], Any]) -> Array:
        return bool(jax.tree.leaves(part(tangents[0]))) | (_is_differentiated(part(problem)) > 0)

    # Most inputs cannot move the solution out of the span of the basis. For those, solving
    # beyond it would only divide rounding errors by λ.
    weights_matter = problem.penalty.standardize | (problem.weights == 0).any()
    leaves_span = problem.X is not None and is_moving(
        lambda problem: (problem.X, problem.penalty)
    ) | (weights_matter & is_moving(lambda problem: problem.weights))
    # At a faint λ that error would swamp the answer. A plain penalty then gives the fit of least
    # norm, whose derivative is known; any other gives no derivative rather than a wrong one.
    is_plain = problem.penalty.is_plain
    trust = jnp.where(solution.is_faint, 0 if is_plain else jnp.nan, 1).astype(params.dtype)
    shared = detach(problem if reduced is None else reduced)
    fixed_lams, theta = detach((lams, solution.theta))

    def solve(hessian: Any, rhs: Array) -> Array:
        def within(rhs: Array) -> tuple[Array, Any]:
            return batching.run(_HessianSolver(), shared, (fixed_lams, theta, rhs))

        step, (is_complete, diagonal, total_weight) = within(rhs)
        if problem.X is None:
            return step

        def beyond() -> Array:
            # Outside the span the loss has no curvature, and the penalty alone answers.
            rest = diagonal.pseudo_solve((rhs - hessian(step))[..., 1:])
            rest = divide(rest, 2 * mean_lam(problem.family, fixed_lams, total_weight)[..., None])
            wider = step + jnp.pad(trust[..., None] * rest, ((0, 0), (0, 0), (1, 0)))
            return wider + within(rhs - hessian(wider))[0]

        return lax.cond(leaves_span & ~is_complete, beyond, lambda: step)

    _, hessian = jax.linearize(gradient, params)
    change = partial_jvp(partial(gradient, params), inputs, tangents)[1]
    tangent = lax.custom_linear_solve(hessian, -change, solve, symmetric=True)
    if problem.X is None or (is_plain and tangents[0].X is None):
        return tangent

    def shorten(inputs: tuple[Array, Problem]) -> Array:
        is_faint = solution.is_faint & is_plain
        return least_norm(
            *inputs, shift, jnp.where(is_faint, 0, fixed_lams), solution.is_unique & ~is_faint
        )

    return partial_jvp(shorten, (params, problem), (tangent, tangents[0]))[1]


@dataclass(frozen=True)
class _HessianSolver:
    """Applies T (Tᵀ H T)⁻¹ Tᵀ at each λ, with T the basis."""

    def __call__(
        self, data: Problem | Reduced, lanes: tuple[Array, Array, Array]
    ) -> tuple[Array, Any]:
        lams, theta, rhs = lanes
        reduced = (
            data if isinstance(data, Reduced) else reduce(data, lams, keep_rows=theta is not None)
        )
        basis = reduced.basis
        lams, rhs = solver_lams(reduced, lams), basis.pull_back(rhs)
        if theta is None:
            step = solve_normal_equations(reduced, lams, rhs) / 2
        else:
            task = make_task(reduced, 0, 0.0)

            def solve_one(lane: list[Array]) -> Array:
                lam, theta, rhs = lane
                found = task.exact_solve(theta, lam, task.rows.centred(rhs))
                return task.rows.centred(found)

            # Only a quadratic loss has many targets, and its Hessian does not depend on y.
            each = [array.reshape(len(lams), -1, len(task.start)) for array in (theta, rhs)]
            each = [jnp.broadcast_to(lams, each[0].shape[:2]), *each]
            step = lax.map(solve_one, [lax.collapse(a, 0, 2) for a in each]).reshape(rhs.shape)
        is_complete = basis.active[1:].sum() == len(reduced.shift)
        return basis.to_params(step), (
            is_complete,
            reduced.columns.diagonal,
            reduced.total_weight,
        )

    def working_set(self, data: Problem | Reduced, is_batched: Any, are_batched: Any) -> int | None:
        if any(jax.tree.leaves(is_batched)):
            return 3 * sum(leaf.size for leaf in jax.tree.leaves(data))
        # A Jacobian batches only the right-hand side, and then one factorisation serves it all.
        return None if any(jax.tree.leaves(are_batched[:2])) else 0
