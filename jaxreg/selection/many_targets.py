"""A fold's mean squared errors at every λ and target, without forming the predictions.

Along the spectrum the coefficients are θⱼ = fⱼ bⱼ, with fⱼ = 1 / (1 + λ sⱼ), and the error is a
quadratic form in them. By partial fractions, fᵢ fⱼ = (sᵢ fᵢ − sⱼ fⱼ) / (sᵢ − sⱼ). So the double sum
Σ Mᵢⱼ θᵢ θⱼ turns into single sums, and one product with a k × k matrix serves every λ.
"""

from dataclasses import replace

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, dot_t, epsilon, t_dot, tall_t_dot
from jaxreg.problem import Problem, counted_response, shares_of
from jaxreg.reduction import Reduced
from jaxreg.solution import solver_lams
from jaxreg.spectrum import Spectrum, spectrum_of
from jaxreg.status import Status
from jaxreg.tracing import Array


def mean_squares(reduced: Reduced, test: Problem, lams: Array) -> tuple[Array, Array, Array]:
    """The errors (L, targets), the status (L,), and whether they can be relied on."""
    lams = solver_lams(reduced, lams)
    spectrum = spectrum_of(reduced, lams.min())
    transform = spectrum.rotate(reduced.basis.transform)
    U = design.project(test.X, test.weights, reduced.shift, transform, test.dtype)
    errors, is_accurate = _sum(reduced, spectrum, replace(test, X=U), lams)
    return errors, xp.full(len(lams), int(Status.OK), np.int32), is_accurate


@jit()
def _sum(reduced: Reduced, spectrum: Spectrum, test: Problem, lams: Array) -> tuple[Array, Array]:
    U, shares, rates = test.X, xp.nan_to_num(shares_of(test.weights)), spectrum.rates
    y, weighted = counted_response(test)[0] - reduced.level[None], shares[:, None] * U
    M, b, eps = t_dot(weighted, U), spectrum.rotate(reduced.cross), epsilon(rates)
    # For close rates fᵢ fⱼ is (fᵢ² + fⱼ²) / 2 instead. At this gap the two formulas err alike.
    gaps = rates[:, None] - rates[None]
    is_tied = xp.abs(gaps) <= eps ** (1 / 3) * xp.maximum(rates[:, None], rates[None])
    apart = xp.where(is_tied, 0, 2 * M * divide(rates[:, None], gaps))
    linear = b * (dot_t(b, apart) - 2 * tall_t_dot(weighted, y).T)
    square = b * dot(b, xp.where(is_tied, M, 0))
    kept, total = spectrum.shrinkage(lams)[0], dot(shares, y * y)
    errors = total[None] + dot_t(kept, linear) + dot_t(kept**2, square)

    size = total[None] + dot_t(kept, b * b * M.diagonal()[None])
    is_accurate = ((eps ** (2 / 3) + reduced.basis.blur.max()) * size <= eps**0.44 * errors).all()
    # Of equally good fits the basis holds that of least penalty, and not that of least norm.
    is_settled = test.penalty.is_plain | reduced.basis.unique[(lams > 0).all().astype(int)]
    return errors, is_accurate & is_settled & (reduced.status == Status.OK)
