"""Three ways for the one Newton's method to solve with a Hessian that couples the classes.

With K classes and k columns the matrix costs n K² k² to form, and a product with it only n K k. So
all but small problems first take rough steps by conjugate gradients, preconditioned by a Kronecker
product. What those cannot settle is finished with exact steps: by the matrix where there is room.
"""

from dataclasses import replace

import numpy as np

from jaxreg.backend import xp
from jaxreg.joint import JointRows
from jaxreg.lapack import eigh
from jaxreg.linalg import Pencil, divide, dot, epsilon, factor_pencil
from jaxreg.solvers.krylov import ExactSteps, RoughSteps
from jaxreg.solvers.model import Anchor, Model, Task
from jaxreg.tracing import Array, pytree


@pytree
class DenseTask(Task):
    """The whole Hessian is formed. `penalty`, `active` and `units` repeat for each class."""

    rows: JointRows

    def first_model(self, lams: Array, is_wanted: bool) -> tuple[Model, bool]:
        return self.make_placeholder(lambda: self.model_at(self.start, lams[0])), False

    def is_vanishing(self, value: Array, lams: Array) -> Array:
        """At so low a loss every row's own class is the likeliest."""
        shares = self.rows.shares
        return (lams == 0) & (value < xp.where(shares > 0, shares, 1).min() / 2)


@pytree
class _Factored(Anchor):
    """The Hessian at `theta` is near `among` ⊗ `within`, and at least I ⊗ `hessian`.

    `curvature` (n, 1) holds each row's least.
    """

    theta: Array
    among: Array
    within: Array


@pytree
class _KroneckerModel(Model):
    """The inherited `pencil` holds the lower bound, the same for each class.

    Attributes:
        axes, rates: The eigenvectors and eigenvalues of `among`.
        within: The pencil of `within` and the penalty, at `ridge`.
        top: The largest λ at which the lower bound holds.
    """

    axes: Array
    rates: Array
    within: Pencil
    ridge: Array
    top: Array

    def _by_class(self, gradient: Array) -> Array:
        return gradient.reshape(len(gradient), len(self.rates), -1)

    def solve(self, lams: Array, gradient: Array) -> Array:
        turned = dot(self.axes.T, self._by_class(gradient).swapaxes(0, 1))
        ridges = 2 * lams[None] / self.rates[:, None]
        solved = self.within.solve(ridges - self.ridge, turned) / self.rates[:, None, None]
        return dot(self.axes, solved).swapaxes(0, 1).reshape(len(lams), -1)

    def cover(self, lams: Array, gradient: Array) -> Array:
        shifts = (lams - self.anchor.lam)[:, None]
        return self.pencil.solve(shifts, self._by_class(gradient)).reshape(len(lams), -1)

    def error(self, lams: Array) -> Array:
        return xp.where(lams <= self.top, super().error(lams), 1)


@pytree
class KroneckerTask(RoughSteps, DenseTask):
    rows: JointRows

    @property
    def max_width(self) -> int:
        """The classes already widen the products, and short groups start nearer their ends."""
        return 4 if self.rows.classes <= 40 else 2

    @property
    def slack(self) -> Array:
        return 4

    def model_cost(self, width: int) -> float:
        """As good as free: the lower bound seldom holds for the next group."""
        return 0

    def renewal_interval(self, width: int) -> int:
        return 6

    def exact_anchor(self, theta: Array, lam: Array) -> Anchor:
        eta, score, curvature = self.rows.row_derivatives(theta)
        least = curvature.min(1).clip(min=0)
        scatter, factors = self.scatter(eta, score, curvature), self.rows.kronecker_factors(eta)
        lower = self.rows.gram(least)
        return _Factored(lam, lower, least[:, None], scatter, np.False_, theta, *factors)

    def diagonal(self, anchor: Anchor) -> Array:
        return xp.tile(super().diagonal(anchor), self.rows.classes)

    def model(self, anchor: Anchor, other: Anchor | None = None) -> Model:
        assert isinstance(anchor, _Factored)
        k, classes = len(self.gram), self.rows.classes
        active, penalty = self.active[:k], self.penalty[:k]
        is_active, eps = xp.outer(active, active), epsilon(penalty)
        axes, rates = eigh(anchor.among + anchor.among.trace() / classes**2)
        rates = xp.maximum(rates, eps * rates[-1] + eps**3)

        def pencil(matrix: Array, diagonal: Array, penalty: Array, ridge: Array) -> Pencil:
            added = self.jitter * diagonal + ridge * penalty + ~active
            found = factor_pencil(is_active * matrix + xp.diag(added), penalty, is_rough=False)
            return replace(found, rates=found.rates.clip(min=0))

        ridge = 2 * anchor.lam / rates[-1]
        within = pencil(anchor.within, anchor.within.diagonal() + eps, penalty, ridge)
        # The intercepts' own curvature is `among`. It can be cancelled only by slopes, and those
        # are penalised, so the bound may count the intercepts as penalised too.
        top = 100 * anchor.lam
        weakest = xp.where(active[1:], penalty[1:], np.inf).min()
        level = xp.where(top > 0, xp.minimum(weakest / 4, divide(rates[0], 8 * top)), 0)
        slope = 2 * xp.at(penalty)[0].set(active[0] * level)
        lower = pencil(anchor.hessian, self.diagonal(anchor)[:k], slope, anchor.lam)
        drift, top = xp.zeros_like(anchor.curvature), xp.where(level > 0, top, np.inf)
        return _KroneckerModel(anchor, drift, lower, axes, rates, within, ridge, top)

    def typical_curvature(self, model: Model) -> Array:
        assert isinstance(model, _KroneckerModel)
        return model.rates.sum()


@pytree
class KrylovTask(ExactSteps, KroneckerTask):
    def diagonal(self, anchor: Anchor) -> Array:
        assert isinstance(anchor, _Factored)
        typical = anchor.among.trace() / self.rows.classes * anchor.within
        return super().diagonal(replace(anchor, hessian=typical))
