"""Whether the loss falls for ever along some θ: a linear programme, by an interior-point method.

It runs only after a fit has failed to converge. Convergence itself proves that the minimum
exists, so ordinary fits pay nothing, and nearly separated data is never refused.
"""

from dataclasses import replace

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    while_loop,
)
from jaxreg.blocks import factor_rows
from jaxreg.joint import Bend, JointRows
from jaxreg.lapack import cholesky, solve_lower
from jaxreg.linalg import cholesky_solve, divide, dot, epsilon
from jaxreg.objective import Rows
from jaxreg.probing import rises
from jaxreg.solvers.model import Task
from jaxreg.tracing import Array, pytree

_MAX_STEPS = 200


@pytree
class _Sides:
    """Margins η and −η, of the rows whose loss rises as η falls and as it grows.

    Newton's step is the θ whose margins are nearest to 1 / `pull`, with weights `pull`². It takes
    QR, because the curvature of separated rows falls far below that of the others.
    """

    free: Array
    level: Array
    scale: Array
    noise: Array
    precision = 0.7

    def used(self, rows: Rows) -> Array:
        eta = xp.nan_to_num(self.level, posinf=0, neginf=0) + rows.offset
        return (rows.shares > 0)[None] & rises(
            rows.family.differentiate, eta, rows.y, self.scale, self.noise
        )

    def margins(self, rows: Rows, theta: Array) -> Array:
        eta = rows.times(theta)
        return xp.stack([eta, -eta])

    def no_rows(self) -> Array:
        return xp.diag(xp.append(~self.free, False).astype(self.scale.dtype))

    def add_rows(self, upper: Array, rows: Rows, pull: Array) -> Array:
        def weighted(Z: Array, root: Array, target: Array) -> Array:
            return root[:, None] * xp.column_stack([Z * self.free[None], target])

        curvature = (pull**2).sum(0)
        target = divide(pull[0] - pull[1], curvature)
        return factor_rows(weighted, upper, rows.Z, xp.sqrt(curvature), target)

    def newton_step(self, upper: Array, rows: Rows) -> Array:
        return self.free * solve_lower(upper[:-1, :-1].T, upper[:-1, -1:], transposed=True)[:, 0]


@pytree
class _Rivals:
    """Margins of each row's own class over each other one.

    QR would cost as many times the normal equations as there are classes.
    """

    free: Array
    scale: Array
    precision = 0.45

    def used(self, rows: Rows) -> Array:
        return (rows.shares > 0)[:, None] & (rows.y == 0)

    def margins(self, rows: Rows, theta: Array) -> Array:
        eta = rows.times(theta)
        return (rows.y * eta).sum(1, keepdims=True) - eta

    def no_rows(self) -> Array:
        return xp.zeros((len(self.free) + 1, len(self.free)), self.scale.dtype)

    def add_rows(self, sums: Array, rows: Rows, pull: Array) -> Array:
        """The normal equations, with their right side as a last row."""

        def by_class(y: Array, terms: Array) -> Array:
            return y * terms.sum(0, keepdims=True) - terms

        def bend(y: Array, pull: Array) -> Bend:
            return lambda eta: by_class(y, pull**2 * ((y * eta).sum(0, keepdims=True) - eta))

        assert isinstance(rows, JointRows)
        even = replace(rows, shares=(rows.shares > 0).astype(pull.dtype))
        gradient = dot(by_class(rows.y.T, pull.T), rows.Z).reshape(1, -1)
        return sums + xp.concatenate([even.assemble(bend, rows.y, pull), gradient])

    def newton_step(self, sums: Array, rows: Rows) -> Array:
        free, diagonal = self.free, sums.diagonal()
        matrix = xp.outer(free, free) * (sums[:-1] + rows.gauge(diagonal))
        jitter = 4 * len(free) ** 0.5 * epsilon(sums) * diagonal
        return cholesky_solve(cholesky(matrix + xp.diag(jitter + ~free)), free * sums[-1])


def _add_rows(sums: Array, rows: Rows, kind: _Sides | _Rivals, theta: Array) -> Array:
    used = kind.used(rows)
    return kind.add_rows(sums, rows, used / (1 + used * kind.margins(rows, theta)))


def _widen(ranges: tuple, rows: Rows, kind: _Sides | _Rivals, theta: Array, step: Array) -> tuple:
    """The least and the largest of the margins, of their change, and of their relative growth."""
    used, margin, change = kind.used(rows), kind.margins(rows, theta), kind.margins(rows, step)
    return tuple(
        (part.min(where=used, initial=low), part.max(where=used, initial=high))
        for part, (low, high) in zip((margin, change, change / (1 + margin)), ranges, strict=True)
    )


def separating_direction(
    task: Task, free: Array, wanted: Array, guess: Array, can_search: bool
) -> Array:
    """A θ, zero outside `free`, along which no row's fit worsens and some improve; else zeros.

    With margins m, Σ log(1 + m) is unbounded exactly if there is one. Newton's method on it ends
    either with such a direction, or with a step that grows no 1 + m twofold, which gives positive
    row weights under which the classes balance and so proves that there is none.

    Args:
        guess: Where the solver stopped, which shows a complete separation at once.
    """
    rows, null = task.rows, task.null
    kind: _Sides | _Rivals = _Sides(free, null.level, task.scale, null.score_noise)
    if rows.classes > 1:
        kind = _Rivals(free, task.scale)
    tolerance, far = epsilon(guess) ** kind.precision, xp.full((), np.inf, guess.dtype)

    def ranges(theta: Array, step: Array) -> tuple:
        return task.passes.fold(_widen, ((far, -far),) * 3, kind, theta, step)

    def separates(least: Array, largest: Array) -> Array:
        return (largest > 0) & (least >= -tolerance * largest)

    def newton_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, _, _, count = state
        step = kind.newton_step(task.passes.fold(_add_rows, kind.no_rows(), kind, theta), rows)
        margin, change, growth = ranges(theta, step)
        found = xp.where(separates(*change), step, xp.where(separates(*margin), theta, 0))
        is_open = (growth[1] >= 0.9) & ~found.any()
        return theta + step * 0.9 / xp.maximum(-growth[0], 0.9), found, is_open, count + 1

    guess = xp.where(free, guess, 0)
    is_complete = xp.zeros_like(wanted)
    if rows.classes > 1 or not can_search:  # else the search is cheap, and names fewer columns
        is_complete = wanted & (ranges(guess, guess)[0][0] > 0)
    found = xp.where(is_complete, guess, 0)
    if not can_search:
        return found
    state = xp.zeros_like(guess), found, wanted & ~is_complete, 0
    return while_loop(lambda s: s[2] & (s[3] < _MAX_STEPS), newton_step, state)[1]
