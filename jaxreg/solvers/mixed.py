"""Products in float32, which take half the time, for a large problem in float64.

They give the first steps, and the Hessians wherever those are shown to be good enough. Only a
gradient in float64 can show convergence, so the minimum is found to the same digits.
"""

from functools import partial
from typing import ClassVar

import numpy as np

from jaxreg.backend import xp
from jaxreg.design import weighted_gram
from jaxreg.lapack import cholesky
from jaxreg.linalg import cholesky_solve, divide, inverse_norm
from jaxreg.solvers.model import Anchor, Model, Sharpness, Task
from jaxreg.tracing import Array, branch, pytree, select

_MAX_BLUR = 0.05  # of a Hessian, as a share of its curvature in any direction


@pytree
class _Rounded(Anchor):
    """Attributes:
    blur: How far `hessian` may be off, as a share of the curvature in any direction.
    is_soft: float32 has proved too coarse. A lower λ will be no better.
    """

    blur: Array
    is_soft: Array


@pytree
class _RoundedModel(Model):
    """`blur_drift` is what the anchors' blur adds to the error for each unit of λ."""

    blur_drift: Array

    def error(self, lams: Array) -> Array:
        assert isinstance(self.anchor, _Rounded)
        shifts = xp.abs(lams - self.anchor.lam)
        return super().error(lams) + self.anchor.blur + shifts * self.blur_drift


def _unrounded(anchor: Anchor) -> _Rounded:
    return _Rounded(**vars(anchor), blur=xp.zeros_like(anchor.lam), is_soft=np.False_)


@pytree
class MixedTask(Task):
    # The bias of float32's `exp` leaves the first steps 5e-8 from the minimum, which is a sweep's
    # tolerance. Twice the tolerance with half the slack bounds the error alike, a pass sooner.
    tol_factor: ClassVar[float] = 2

    def uses_exact_newton(self, lam_count: int, is_textbook: bool) -> bool:
        return False

    @property
    def slack(self) -> Array:
        return super().slack / self.tol_factor

    def is_float32_accurate(self, model: Model) -> Array:
        assert isinstance(model.anchor, _Rounded)
        return ~model.anchor.is_soft

    def evaluate_approximately(self, theta: Array, lams: Array) -> tuple[Array, Array]:
        assert self.float32_rows is not None
        sums = self.float32_rows.evaluate(theta.astype(np.float32))
        loss, gradient = (array.astype(theta.dtype) for array in sums)
        return self.penalised(loss, gradient, theta, lams)

    def measure_shortfall(self, theta: Array, *arrays: Array) -> Array:
        """The test has a factor of 10 to spare, so float32 serves within its range."""
        exact = partial(super().measure_shortfall, theta, *arrays)
        if self.float32_rows is None:
            return exact()
        narrowed = [xp.asarray(array, np.float32) for array in (theta, *arrays)]
        shortfall = self.float32_rows.shortfall(*narrowed).astype(theta.dtype)
        is_in_range = (
            (self.null.curvature > 1e-6) & (self.null.curvature < 1e6) & (arrays[-1].max() < 1e12)
        )
        return branch(is_in_range & xp.isfinite(shortfall).all(), lambda: shortfall, exact)

    def first_model(self, lams: Array, is_wanted: bool) -> tuple[Model, bool]:
        model, is_usable = super().first_model(lams, is_wanted)
        anchor = _unrounded(model.anchor)
        return _RoundedModel(anchor, model.drift, model.pencil, anchor.blur), is_usable

    def next_anchor(self, last: Anchor, theta: Array, lam: Array, least_lam: Array) -> Anchor:
        assert isinstance(last, _Rounded)
        eta, score, curvature = self.rows.row_derivatives(theta)
        unknown = xp.zeros_like(last.hessian), xp.full_like(lam, np.inf)
        hessian, blur = branch(
            last.is_soft, lambda: unknown, lambda: self._rough(curvature, least_lam)
        )
        is_good = blur <= _MAX_BLUR

        def exact() -> Array:
            return select(is_good, hessian, self.rows.gram(curvature))

        return _Rounded(
            lam,
            branch(is_good, lambda: hessian, exact),
            curvature,
            self.scatter(eta, score, curvature),
            self.is_concave(curvature),
            xp.where(is_good, blur, 0),
            ~is_good,
        )

    def _rough(self, curvature: Array, lam: Array) -> tuple[Array, Array]:
        """The Hessian from products in float32, and its blur at `lam`."""
        top = (self.rows.shares * curvature).max()
        weights = self.rows.shares * divide(xp.maximum(curvature, 0), top)
        Z = (self.float32_rows or self.rows).Z
        hessian = top * weighted_gram(Z, weights.astype(Z.dtype), np.float32).astype(top.dtype)
        diagonal = hessian.diagonal()
        factor = cholesky(hessian + xp.diag(2 * lam * self.penalty + ~self.active))
        softness = inverse_norm(partial(cholesky_solve, factor), xp.sqrt(diagonal))
        rounding = 4 * len(diagonal) ** 0.5 * float(np.finfo(np.float32).eps)
        is_in_range = (~self.active | (diagonal > 1e-20 * top)).all()  # nothing real underflowed
        return hessian, xp.where(is_in_range, rounding * softness, np.inf)

    def model(self, anchor: Anchor, other: Anchor | None = None) -> Model:
        model = super().model(anchor, other)
        if not isinstance(anchor, _Rounded):
            return model
        drift = xp.zeros_like(anchor.blur)
        if isinstance(other, _Rounded):
            gap = xp.where(model.drift.any(), xp.abs(other.lam - anchor.lam), 0)
            drift = divide(anchor.blur + other.blur, gap)
        return _RoundedModel(anchor, model.drift, model.pencil, drift)

    def contraction(self, sharpness: Sharpness, step: Array) -> Array:
        return xp.minimum(super().contraction(sharpness, step) + _MAX_BLUR, 1)
