"""What fits and paths have in common: the estimates, and predictions from them."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxreg import host
from jaxreg.backend import xp
from jaxreg.blocks import to_device
from jaxreg.compiling import jit
from jaxreg.family import Family
from jaxreg.frames import Formula, NamedMatrix, as_table, check_indexes, is_table, select_columns
from jaxreg.identification import Ambiguity
from jaxreg.inputs import as_shaped
from jaxreg.labels import Labels
from jaxreg.linalg import contract
from jaxreg.messages import Message, Parameter
from jaxreg.operands import as_design, as_matrix, as_operand
from jaxreg.precision import follows_input, reads_on_host, working_dtype
from jaxreg.status import InputError, Status
from jaxreg.tracing import Array, is_traced, namespace, pytree, static
from jaxreg.views import Stored, formed


@pytree
class Predictor:
    """What turns coefficients into predictions: η = level + (X − centre) · coef + offset.

    With columns far from zero this keeps digits that intercept + X · coef would cancel.
    The centre is the sum of the rows of `centre` (parts, p), which in float32 hold more digits
    together than one number could.

    `ambiguities` holds what the data of a rank-deficient formula fit leaves undetermined, at
    λ = 0 and at λ > 0. It is None if the fit's covariance already has that information.
    """

    centre: Array
    labels: Labels | None
    family: Family = static()
    names: tuple[str, ...] | None = static()
    has_intercept: bool = static()
    has_offset: bool = static()
    has_targets: bool = static()
    responses: tuple[str, ...] | None = static(default=None)
    formula: Formula | None = static(default=None)
    ambiguities: tuple[Ambiguity | None, Ambiguity | None] | None = None

    def match_columns(self, X: Any, convert: Callable[[Any], Any] = as_design) -> Array:
        """X as numbers, with the columns of a dataframe matched by name."""
        columns = self.formula.columns if self.formula else self.names
        X = as_table(X, columns) if columns else X
        if self.formula and is_table(X):
            X = self.formula.design(X)
        elif self.names and is_table(X):
            X = select_columns(X, self.names)
        elif columns != self.names and not isinstance(X, NamedMatrix):
            self._refuse_array(columns or ())
        X, p = convert(X), self.centre.shape[-1]
        if X.shape[1] != p:
            raise ValueError(
                f"X has shape {X.shape}, but the model has {p} columns; pass shape (rows, {p})."
            )
        return X

    def _refuse_array(self, columns: tuple[str, ...]) -> None:
        """An array is taken as the design, unless the raw columns would have its shape."""
        if len(columns) == self.centre.shape[-1]:
            raise ValueError(f"The formula transforms its columns; pass a table of {columns}.")

    def extra(self, option: str, X: Any, given: Any) -> Any:
        """The "offset" or "weights" of new rows. A formula finds its own in their table."""
        X = as_table(X, self.formula.columns) if self.formula else X
        check_indexes(X=X, **{option: given})
        return self.formula.extra(option, X, given) if self.formula and is_table(X) else given

    def operand(self, X: Any) -> Array:
        return as_operand(self.match_columns(X, as_matrix))

    def design(self, X: Any) -> Array:
        """X − centre, unformed if X is sparse or memory-mapped."""
        return self._shifted(self.operand(X))

    def eta(self, X: Array, level: Array, coef: Array, axis: int) -> Array:
        """From an `operand`. Its rows take the place of the columns, which are `axis` of `coef`."""
        is_on_host = isinstance(X, np.ndarray) and namespace(coef, self) is np
        if not (is_on_host and X.size):
            return _device_eta(self._shifted(X), level, coef, axis)
        # X is shifted a block at a time, and never copied.
        first, *others = self.centre.astype(np.float64)
        shift, slopes = first + sum(others), np.moveaxis(coef, axis, 0).reshape(len(first), -1)
        transform = np.vstack([np.ravel(level) + (shift - first - sum(others)) @ slopes, slopes])
        eta = host.project(X, np.ones(len(X)), shift, transform, np.float64)
        return np.moveaxis(eta.reshape(len(X), *np.shape(level)), 0, axis)

    def _shifted(self, X: Array) -> Array:
        if isinstance(X, Stored):
            return replace(to_device(X, working_dtype()), base=self._centred(X.base[None])[0])
        return self._centred(X)

    def _centred(self, X: Array) -> Array:
        dtype, pieces = working_dtype(), [X]
        if isinstance(X, np.ndarray) and dtype != X.dtype:
            for _ in range(len(self.centre) - 1):  # what each narrowing leaves
                pieces.append(pieces[-1] - pieces[-1].astype(dtype))
        return _difference([to_device(piece, dtype) for piece in pieces], self.centre)


@jit()
def _difference(pieces: list[Array], parts: Array) -> Array:
    """Σ `pieces` − Σ `parts`, pair by pair, so that the large ones cancel first."""
    parts = parts.astype(pieces[0].dtype)[:, None]
    return sum(piece - part for piece, part in zip([*pieces, 0, 0], parts, strict=False))


@jit(3)
def _device_eta(X: Array, level: Array, coef: Array, axis: int) -> Array:
    return xp.moveaxis(contract(coef, X, axis, 1), -1, axis) + xp.expand_dims(level, axis)


def for_each_fit[Method: Callable[..., Any]](method: Method) -> Method:
    """Let a method of one result serve the batch of results that a `vmap` returns."""

    @wraps(method)
    def call(self: Estimates, *args: Any, **kwargs: Any) -> Any:
        if self._predictor.centre.ndim == 2:
            return method(self, *args, **kwargs)
        return jax.vmap(lambda one: call(one, *args, **kwargs))(self)

    return call  # type: ignore[return-value]


@reads_on_host
@pytree
class Estimates:
    """What a fit and a path have in common. A path's fields have a leading axis for λ."""

    coef: Array
    intercept: Array
    status: Array
    n_iter: Array
    loss_history: Array | None
    _level: Array
    _predictor: Predictor

    @property
    def converged(self) -> Array:
        """Whether the coefficients minimise the objective; a rank-deficient fit's do."""
        return self.status <= int(Status.RANK_DEFICIENT)

    @property
    def classes(self) -> Array | None:
        """The labels; of two, the second is modelled. None if y holds numbers."""
        labels = self._predictor.labels
        return None if labels is None else labels.classes

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each entry of `params`."""
        predictor = self._predictor
        names = predictor.names or tuple(f"x{j}" for j in range(predictor.centre.shape[-1]))
        return ("Intercept", *names) if predictor.has_intercept else names

    @property
    def formula(self) -> str | None:
        """The text of the formula, if the fit had one."""
        formula = self._predictor.formula
        return formula.text if formula else None

    @property
    def n_dropped(self) -> int:
        """The rows that a formula left out for their missing values."""
        formula = self._predictor.formula
        return formula.dropped if formula else 0

    @property
    def _response_name(self) -> str:
        return (self._predictor.responses or ("y",))[0]

    @property
    def _column_labels(self) -> dict[str, Any]:
        """What the columns of `coef` are, if it has any, and their names."""
        if self._classes > 1:
            return {"class": self.classes}
        targets = self._predictor.responses or range(self.coef.shape[-1])
        return {"target": targets} if self._has_fits else {}

    @property
    def _has_fits(self) -> bool:
        """Whether each column of `coef` is a fit of its own."""
        return self._predictor.has_targets and self._classes == 1

    @property
    def _classes(self) -> int:
        """How many columns of `coef` one loss couples."""
        return self.coef.shape[-1] if self._predictor.family.is_joint else 1

    @property
    def _column_axis(self) -> int:
        return self.coef.ndim - 1 - self._predictor.has_targets

    @property
    def params(self) -> Array:
        """The intercept, if there is one, and then `coef`."""
        if not self._predictor.has_intercept:
            return self.coef
        axis = self._column_axis
        return xp.concatenate([xp.expand_dims(self.intercept, axis), self.coef], axis)

    @property
    def _lam_per_fit(self) -> Array:
        """λ, with the leading axes of `status`."""
        result: Any = self
        return result.lams if hasattr(result, "lams") else result.lam

    @property
    def _has_covariance_ambiguity(self) -> bool:
        """Whether the covariance describes the rank deficiency of every column of `coef`."""
        return getattr(self, "_inference", None) is not None and not np.ndim(self._lam_per_fit)

    def _get_ambiguities(self) -> tuple[Ambiguity | None, Ambiguity | None]:
        if self._predictor.ambiguities is not None:
            return self._predictor.ambiguities
        result: Any = self
        ambiguity = None
        if self._has_covariance_ambiguity:
            ambiguity = result._inference.get().covariance.ambiguity
        return ambiguity, ambiguity

    def _mask_unidentified(self, eta: Array, X: Array) -> Array:
        """Set η to NaN in the rows of X at which the minimizers of a formula fit disagree."""
        predictor = self._predictor
        if predictor.formula is None or predictor.formula.is_legacy or not len(X):
            return eta
        is_deficient = self.status == int(Status.RANK_DEFICIENT)
        if not (is_traced(is_deficient) or np.any(is_deficient)):
            return eta
        centered = formed(predictor._shifted(X), "A rank-deficient fit", "Pass fewer rows.")
        rows = xp.pad(centered, ((0, 0), (1, 0)), constant_values=float(predictor.has_intercept))
        unpenalized, penalized = (
            xp.ones(len(rows), bool) if ambiguity is None else ambiguity.is_identified(rows)
            for ambiguity in self._get_ambiguities()
        )
        # Broadcast everything to the axes of eta: (λ of a path, rows, targets or classes).
        axis = self._column_axis
        row_shape = (1,) * axis + (-1,) + (1,) * predictor.has_targets
        fit_shape = (-1,) * axis + (1,) * (eta.ndim - axis)
        lam = xp.reshape(self._lam_per_fit, fit_shape if axis else (1,) * (eta.ndim - 1) + (-1,))
        is_identified = xp.where(
            lam > 0, penalized.reshape(row_shape), unpenalized.reshape(row_shape)
        )
        is_valid = is_identified | ~xp.reshape(is_deficient, fit_shape)
        # A product, because `where(is_valid, eta, nan)` would have a gradient of zero.
        return eta * xp.where(is_valid, 1, np.nan).astype(eta.dtype)

    @follows_input
    @for_each_fit
    def linear_predictor(self, X: Any, offset: Any = None) -> Array:
        """η = intercept + X · coef + offset, for each row of X.

        A formula fit gives NaN for a row whose η the fitted data does not identify.
        """
        predictor, axis = self._predictor, self._column_axis
        X, offset = predictor.operand(X), predictor.extra("offset", X, offset)
        eta = self._mask_unidentified(predictor.eta(X, self._level, self.coef, axis), X)
        if offset is None:
            if predictor.has_offset:
                raise InputError(
                    Message(
                        "The model was fitted with an offset; pass ",
                        Parameter("offset"),
                        " for the new rows too.",
                    )
                )
            return eta
        shapes = [(len(X),), eta.shape[axis:]][predictor.family.is_joint :]
        offset = as_shaped("offset", offset, f"X has {len(X)} rows", *shapes)
        return eta + offset.reshape(
            (1,) * axis + offset.shape + (1,) * (eta.ndim - axis - offset.ndim)
        )

    @follows_input
    def predict(self, X: Any, offset: Any = None) -> Array:
        """The mean response: of two classes the second's probability, and of more each one's."""
        return self._predictor.family.response(self.linear_predictor(X, offset))

    def _log_odds(self, X: Any, offset: Any) -> Array:
        if self._predictor.labels is None:
            raise ValueError("This model has no classes; use predict.")
        return self.linear_predictor(X, offset)

    @follows_input
    def predict_proba(self, X: Any, offset: Any = None) -> Array:
        """The probability of each class, one column each, in the order of `classes`."""
        family, eta = self._predictor.family, self._log_odds(X, offset)
        return family.response(eta if family.is_joint else xp.stack([-eta, eta], axis=-1))

    @follows_input
    def predict_class(self, X: Any, offset: Any = None) -> Array:
        """The most probable label of each row.

        A row without a prediction gives NaN, or None for text and for very large integers.
        """
        eta, classes = self._log_odds(X, offset), self.classes
        assert classes is not None
        magnitude = 0
        if classes.dtype.kind in "iu" and isinstance(classes, np.ndarray):
            magnitude = max(abs(int(classes.min())), int(classes.max()))
        # Without x64, JAX would truncate 64-bit labels, so they stay on the host as text does.
        is_truncated = magnitude >= 2**31 and working_dtype() == np.float32
        is_text = classes.dtype.kind not in "biuf" or is_truncated
        if is_text and is_traced(eta):
            kind = "Without x64, 64-bit" if is_truncated else "Text"
            raise ValueError(
                f"{kind} labels cannot be traced; use predict_proba under jit and vmap."
            )
        eta = np.asarray(eta) if is_text else eta
        if self._predictor.family.is_joint:
            chosen, eta = xp.take(classes, eta.argmax(-1)), eta.sum(-1)
        else:
            chosen = xp.where(eta > 0, classes[..., 1:], classes[..., :1])
        is_failed = xp.isnan(eta)
        if is_traced(is_failed):  # the type cannot depend on the values, so only floats show NaN
            return xp.where(is_failed, np.nan, chosen) if classes.dtype.kind == "f" else chosen
        if not is_failed.any():
            return chosen
        if is_text or magnitude > 2 ** (np.finfo(working_dtype()).nmant + 1):
            return np.where(is_failed, np.array(None), np.asarray(chosen))
        return xp.where(is_failed, np.nan, chosen)

    def __repr__(self) -> str:
        shown = ("lam", "lams", "status", "intercept", "coef")
        fields = ", ".join(f"{name}={getattr(self, name)}" for name in shown if hasattr(self, name))
        return f"{type(self).__name__}({fields})"
