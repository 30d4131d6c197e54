"""Choose a basis for the data at hand, and express the data in it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.basis import (
    Basis,
    Columns,
    Kernel,
    careful_basis,
    centred_gram,
    diagonal_basis,
    factor_kernel,
    kernel_basis,
    scaled_basis,
    stored_kernel,
    unformed_basis,
)
from jaxreg.blocks import is_small, to_device
from jaxreg.compiling import jit
from jaxreg.design import Moments
from jaxreg.family import Family
from jaxreg.linalg import dot, t_dot
from jaxreg.probing import Null
from jaxreg.problem import Problem, least_lam, mean_lam
from jaxreg.response import Response
from jaxreg.tracing import Array, branch, is_traced, replace
from jaxreg.views import Stored, formed

SHARP = 1e-12  # the rounding error in Z, if the data is small or the closed form reads its rows
MAX_BLUR = 1e-8  # and otherwise
_NARROW_BLUR = 1e-14  # in float64, and so 5e-6 in float32


@dataclass(frozen=True)
class Rebasing:
    """The routes to a basis. Each returns it, the `gram` and `cross` in it, and Z if it is kept."""

    problem: Problem
    X: Array
    response: Response
    moments: Moments
    columns: Columns
    is_invalid: Array
    keep_rows: bool
    is_direct: bool

    @property
    def _data(self) -> tuple[Array, Array, Array]:
        return self.X, self.response.shares, self.moments.shift

    def _project(self, basis: Basis, blur: float | None = None) -> Array:
        """Z, in extended precision if it would otherwise be more blurred than this."""
        X, shares, shift = self._data
        dtype = self.problem.dtype if self.keep_rows else X.dtype
        is_sharp = blur is None or X.dtype != np.float64 or _is_sharp(basis, blur)
        # Rows that are projected as they are read cannot be narrowed afterwards.
        if isinstance(X, Stored) and (dtype == X.dtype or _is_sharp(basis, _NARROW_BLUR)):
            return design.view(X, shares, shift, basis.transform, xp.logical_not(is_sharp))
        return branch(
            is_sharp,
            lambda: design.project(X, shares, shift, basis.transform, dtype),
            lambda: design.project_exactly(
                to_device(X, X.dtype), shares, shift, basis.transform, dtype
            ),
        )

    def _measured(self, basis: Basis) -> tuple[Any, ...]:
        # Taking the moments of the projected data absorbs the basis's own rounding errors.
        is_read = is_small(self.X) or (self.keep_rows and self.is_direct)
        Z = self._project(basis, SHARP if is_read else MAX_BLUR)
        gram, cross = _measure(design.moments(Z, self.response.shares, self.response.y))
        return basis, gram, cross, Z if self.keep_rows else None

    def _careful(self) -> Basis:
        return careful_basis(self.columns, design.factor(*self._data, self.columns.centre))

    def _unformed(self, kernel: Kernel) -> tuple[Any, ...]:
        shares = self.response.shares
        basis, Z = unformed_basis(kernel, shares)
        return basis, np.diag(basis.active).astype(Z.dtype), _cross(Z, shares, self.response.y), Z

    def for_products(self) -> tuple[Any, ...]:
        basis = diagonal_basis(self.columns)
        Z = design.view(*self._data, basis.source)
        return basis, None, None, Z

    def for_wide(self) -> tuple[Any, ...]:
        problem, X = self.problem, self.X
        is_plain = X.dtype == problem.dtype and problem.penalty.tikhonov is None
        if isinstance(X, Stored):
            if is_plain and X.dtype == np.float64 and not is_traced(self.columns, self.response):
                kernel, is_safe = stored_kernel(self.columns, *self._data)
                if is_safe or self.is_invalid:
                    return self._unformed(kernel)
            need = "Factoring this wide X"
            X = formed(X, need, "Use lam > 0, folds as cv, and no tikhonov.")
            return replace(self, X=X).for_wide()
        kernel, is_safe = factor_kernel(self.columns, *self._data)
        is_plain = is_plain & (
            not (problem.firth or is_small(X) or is_traced(is_safe, self.response))
        )
        if is_plain and is_safe:
            return self._unformed(kernel)
        is_easy = is_safe | self.is_invalid
        return self._measured(branch(is_easy, lambda: kernel_basis(kernel), self._careful))

    def for_tall(self, lams: Array) -> tuple[Any, ...]:
        problem, response, moments = self.problem, self.response, self.moments
        ridge = _least_ridge(problem.family, lams, response.total_weight, response.null)
        quick, gram, is_safe = scaled_basis(
            self.columns, replace(moments, cross=None), ridge, problem.dtype
        )

        def scaled() -> tuple[Any, ...]:
            Z = self._project(quick) if self.keep_rows else None
            return quick, *_rescale(quick, gram, moments), Z

        is_easy = self.X.shape[1] == 0 or is_safe | self.is_invalid
        return branch(is_easy, scaled, lambda: self._measured(self._careful()))


@jit(1)
def _is_sharp(basis: Basis, limit: float) -> Array:
    return ~(basis.blur.max() > limit)


@jit(0)
def _least_ridge(family: Family, lams: Array, total_weight: Array, null: Null) -> Array:
    """The multiple of the penalty that the least λ adds to the Gram matrix."""
    curvature = family.max_curvature or null.curvature
    ridge = 2 * mean_lam(family, least_lam(lams), total_weight) / curvature
    return ridge.astype(total_weight.dtype)


@jit()
def _measure(moments: Moments) -> tuple[Array, Array]:
    """The Gram matrix and cross products about zero, from the moments of Z."""
    cross = moments.cross + moments.y_mean[:, None] * moments.shift
    return centred_gram(moments, -moments.shift), cross


@jit()
def _cross(Z: Array, shares: Array, y: Array) -> Array:
    return t_dot(shares[:, None] * y, Z)


@jit()
def _rescale(basis: Basis, gram: Array, moments: Moments) -> tuple[Array, Array]:
    """The Gram matrix and cross products of Z, from those of X."""
    assert moments.cross is not None
    level = basis.active[0].astype(gram.dtype)
    cross = dot(xp.column_stack([moments.y_mean, moments.cross]), basis.transform)
    return xp.at(xp.pad(gram, (1, 0)))[0, 0].set(level), cross
