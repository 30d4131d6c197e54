"""The task for a sweep so small that NumPy's time is that of Python's calls.

All λ step together, each with its own exact Hessian, which takes the fewest calls.
"""

import numpy as np

from jaxreg.lapack import cholesky, invert_upper
from jaxreg.solvers.model import Anchor, Model, Task
from jaxreg.tracing import Array, pytree


@pytree
class _BatchedModel(Model):
    """`roots` (B, k, k) holds, for each λ, an R with R Rᵀ the inverse of the Hessian."""

    roots: Array

    def solve(self, lams: Array, gradient: Array) -> Array:
        return np.matvec(self.roots, np.vecmat(gradient, self.roots))

    def error(self, lams: Array) -> Array:
        return np.zeros_like(lams)


@pytree
class BatchedTask(Task):
    @property
    def max_width(self) -> int:
        return np.iinfo(np.int32).max

    def renewal_interval(self, width: int) -> int:
        return 1

    def first_model(self, lams: Array, is_wanted: bool) -> tuple[Model, bool]:
        return _BatchedModel(None, None, None, None), False  # type: ignore[arg-type]

    def diagonal(self, anchor: Anchor) -> Array:
        return anchor.hessian.diagonal(axis1=1, axis2=2) + self.curvature_floor

    def renew(
        self, model: Model, theta: Array, lams: Array, running: Array
    ) -> tuple[Model, Array, Array]:
        rows, eta = self.rows, self.rows.predictors(theta)
        score, curvature = (array[:, 0] for array in rows.own_derivatives(eta))
        hessians = ((rows.shares * curvature)[:, None] * rows.Z.T) @ rows.Z
        scatter = self.scatter(eta[:, 0], score, curvature)[:, None]
        anchor = Anchor(lams, hessians, curvature, scatter, self.is_concave(curvature[running]))
        added = (
            self.jitter * self.diagonal(anchor) + 2 * lams[:, None] * self.penalty + ~self.active
        )
        matrices = np.outer(self.active, self.active) * hessians
        np.einsum("bii->bi", matrices)[...] += added
        roots = np.zeros_like(matrices)
        for index in np.flatnonzero(running):
            roots[index] = invert_upper(cholesky(matrices[index]).T)
        return _BatchedModel(anchor, None, None, roots), running, np.full_like(lams, np.nan)  # type: ignore[arg-type]
