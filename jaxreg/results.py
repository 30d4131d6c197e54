"""What the fits and paths return: frozen pytrees that do not keep the data alive."""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.frames import Library
from jaxreg.intervals import Intervals
from jaxreg.precision import follows_input, reads_on_host
from jaxreg.predictor import Estimates, for_each_fit
from jaxreg.status import Status
from jaxreg.summary import Summary, summarise
from jaxreg.tables import grid_frame, named_columns, refuse_batch
from jaxreg.tracing import Array, Deferred, is_traced, pytree
from jaxreg.tradeoff import Tradeoff


@reads_on_host
@pytree
class Fit(Intervals):
    """One fitted model, with the methods of `Estimates`, `Statistics` and `Intervals`.

    Attributes:
        coef: (p,), or (p, k) for k targets or classes, in the units of X. NaN if the fit failed.
        intercept: A number, or (k,); 0 if there is none.
        lam: The weight of the penalty.
        status: A `Status` code.
        n_iter: The steps that the solver took.
        loss_history: With `history=True`, the objective at the start and after each step.
    """

    lam: Array

    def summary(self, level: float = 0.95, *, allow_bias: bool = False) -> Summary:
        """The table of coefficients, with intervals at `level`, and the statistics of the fit.

        A penalized fit shows intervals only with `allow_bias`; see `conf_int`.
        """
        return summarise(self, self.lam, level, allow_bias)

    def to_frame(
        self, level: float = 0.95, *, library: Library = "pandas", allow_bias: bool = False
    ) -> Any:
        """A row for each term, and target or class: the estimate, and any inference on it.

        `lower` and `upper` bound the estimate. Logistic and Poisson fits add `odds_ratio` or
        `rate_ratio`, with its own bounds, such as `odds_ratio_lower`. The bounds of a penalized
        fit are NaN without `allow_bias`; see `conf_int`.

        Examples:
            >>> jaxreg.ols([1, 2, 3, 4, 5], [2, 1, 5, 3, 5]).to_frame().round(2).loc["x0", "stderr"]
            np.float64(0.46)
        """
        refuse_batch(self, np.ndim(self.status))
        columns = {"estimate": self.params}
        if self._inference is not None:
            columns = columns | (
                {name: getattr(self, name) for name in ("stderr", "statistic", "pvalue")}
            )
            interval = self._compute_conf_int(level, allow_bias)
            columns["lower"], columns["upper"] = np.moveaxis(interval, -1, 0)
            if ratio := self._predictor.family.ratio:
                suffixes = {"estimate": "", "lower": "_lower", "upper": "_upper"}
                with np.errstate(over="ignore"):
                    for source, suffix in suffixes.items():
                        columns[ratio.replace(" ", "_") + suffix] = np.exp(columns[source])
        return grid_frame({"term": self.terms, **self._column_labels}, columns, library)


@reads_on_host
@pytree
class Path(Estimates):
    """The fits at L values of λ. Every field of `Fit` gains a leading axis; `path[i]` is a `Fit`.

    Attributes:
        lams: (L,) In the caller's order.
    """

    lams: Array
    _tradeoff: Deferred[Tradeoff]

    def _marked(self, array: Array) -> Array:
        """`array` (L, targets), with NaN for failed fits, and summed if y was a vector."""
        array = array * xp.where(self.status <= Status.MAX_ITER, 1, np.nan)[:, None]
        return array if self._has_fits else array.sum(1)

    @property
    @follows_input
    @for_each_fit
    def edf(self) -> Array:
        """(L,) The effective degrees of freedom: the trace of the hat matrix."""
        return self._tradeoff.get().edf() * xp.where(self.status <= Status.MAX_ITER, 1, np.nan)

    @property
    @follows_input
    @for_each_fit
    def residual_norm(self) -> Array:
        """(L,) or (L, k) The root of the weighted residual sum of squares, or of the deviance."""
        return xp.sqrt(self._marked(self._tradeoff.get().deviance()))

    @property
    @follows_input
    @for_each_fit
    def penalty_norm(self) -> Array:
        """(L,) or (L, k) The root of what λ multiplies: ‖coef‖ for the plain penalty."""
        tradeoff, coef = self._tradeoff.get(), xp.atleast_3d(self.coef).swapaxes(1, 2)
        if self._classes > 1:  # at λ = 0 too, the classes count alike
            coef = coef - coef.mean(1, keepdims=True)
        return xp.sqrt(self._marked(tradeoff.penalty.value(coef, tradeoff.scale[None, None])))

    def to_frame(self, *, library: Library = "pandas") -> Any:
        """`params`, with a row for each λ, and target or class, and a column for each term."""
        refuse_batch(self, np.ndim(self.status) > 1)
        columns = named_columns(self.terms, np.moveaxis(self.params, 1, 0))
        return grid_frame({"lam": self.lams, **self._column_labels}, columns, library)

    def __len__(self) -> int:
        return self.lams.shape[-1]

    def __iter__(self) -> Iterator[Fit]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Fit:
        if not is_traced(index):
            index = range(len(self))[operator.index(index)]  # JAX would clamp one out of range
        fields = (
            self.coef,
            self.intercept,
            self.status,
            self.n_iter,
            self.loss_history,
            self._level,
            self.lams,
        )
        coef, intercept, status, n_iter, history, level, lam = jax.tree.map(
            lambda field: (xp.asarray(field) if is_traced(index) else field)[index], fields
        )
        if history is not None and not is_traced(n_iter):
            history = history[: n_iter + 1]
        return Fit(coef, intercept, status, n_iter, history, level, self._predictor, None, lam)
