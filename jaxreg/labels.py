"""From labels, however they are coded, to the share of each class in each row."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.frames import get_categories, preserve_integers
from jaxreg.messages import Message, Parameter, Row
from jaxreg.precision import as_numbers
from jaxreg.sharding import on_host
from jaxreg.status import InputError
from jaxreg.tracing import Array, is_traced, namespace, pytree, static

MAX_CLASSES = 1000


@pytree
class Labels:
    """The classes. For a traced y only its values tell 0 from −1, so `low` holds the first."""

    values: tuple[Any, ...] | None = static()
    low: Array | None = None

    @property
    def classes(self) -> Array:
        if self.low is None:
            return build_label_array(self.values or ())
        xp = namespace(self.low)
        return xp.stack([self.low, xp.ones_like(self.low)], axis=-1)


def from_signs(y: Array, counted: Array) -> tuple[Array, Array]:
    """Proportions from a y that is ±1 or in [0, 1] on the `counted` rows, and whether it is ±1."""
    is_signed = ((xp.abs(y) == 1) | ~counted).all() & ((y < 0) & counted).any()
    return xp.where(is_signed, (y + 1) / 2, y), is_signed


def encode(y: Any, classes: Any, weights: Array, first: int = 0) -> tuple[Array, Labels]:
    """Of two classes, the share (n,) of the second in each row; of more, one-hot rows (n, k).

    Without `classes`, the order is the declared one of a categorical y, and otherwise sorted.
    `first` is the index of the first row.
    """
    given = None if classes is None else tuple(np.asarray(classes).ravel().tolist())
    if given is not None and not 2 <= len(set(given)) == len(given) <= MAX_CLASSES:
        raise InputError(
            Message(
                Parameter("classes"),
                f" must hold from two to {MAX_CLASSES:,} different labels, not {_shown(given)}.",
            )
        )
    if is_traced(y):
        y = as_numbers("y", y).ravel()
        if given is not None:
            matches = y[:, None] == np.array(given)[None]
            hot = xp.where(matches.any(1, keepdims=True), matches, np.nan).astype(y.dtype)
            return hot if len(given) > 2 else hot[:, 1], Labels(given)
        shares, is_signed = from_signs(y, weights > 0)
        return shares, Labels(None, -is_signed.astype(np.int32))

    categories = get_categories(y)
    y, counted = as_labels("y", y, weights, given or (), first)
    if given is None and categories is not None:
        given = order_classes(np.unique(y[counted]).tolist(), categories)
    if y.dtype.kind == "f":
        is_finite = np.isfinite(y)
        counted = counted & is_finite
        is_inside = (y >= 0) & (y <= 1)
        if is_inside[counted].all() and given in (None, (0, 1)):
            return y.astype(np.float64), Labels(given or (0.0, 1.0))
        if given is None and (y[counted] % 1 != 0).any():
            row = np.argmax(counted & ~is_inside)
            raise InputError(
                Message(
                    f"y holds {y[row]} in row ",
                    Row(first + int(row)),
                    ", but non-integer floats must all be proportions in [0, 1]. "
                    "Pass labels or proportions, or use a linear model.",
                ),
                parameter="y",
            )
    found = given or tuple(np.unique(y[counted]).tolist())
    if len(found) > MAX_CLASSES:
        raise InputError(
            f"y has {len(found):,} classes {_shown(found)}, and the limit is {MAX_CLASSES:,}. "
            'For counts use glm with "poisson", and for measurements a linear model.',
            parameter="y",
        )
    is_class = np.zeros((len(y), max(len(found), 2)), bool)
    for column, label in zip(is_class.T, found, strict=False):
        column[:] = y == np.array(label, y.dtype if given is None else None)
    if given is not None and (is_unknown := counted & ~is_class.any(1)).any():
        row = np.argmax(is_unknown)
        raise InputError(
            Message(
                f"y holds {y[row : row + 1].tolist()[0]!r} in row ",
                Row(first + int(row)),
                ", which is not in ",
                Parameter("classes", _shown(given)),
                ".",
            ),
            parameter="y",
        )
    shares = is_class.astype(np.float64)
    if y.dtype.kind == "f":
        shares[~is_finite] = y[~is_finite, None]
    return shares if len(found) > 2 else shares[:, 1].copy(), Labels(found)


def _shown(labels: tuple[Any, ...]) -> str:
    return f"[{', '.join(map(repr, labels[:8]))}{', …' * (len(labels) > 8)}]"


def order_classes(labels: list[Any], categories: list[Any]) -> tuple[Any, ...] | None:
    """Return the distinct `labels` in the order of `categories`, or None if that is sorted."""
    ranks: dict[Any, int] = {}
    for category in categories:
        ranks.setdefault(normalize_label(category), len(ranks))
    # Only NaN lacks a rank, and the check for non-finite values reports it.
    ranked = [label for label in labels if normalize_label(label) in ranks]
    ordered = sorted(ranked, key=lambda label: ranks[normalize_label(label)])
    return None if ordered == sorted(ranked) else tuple(ordered)


def normalize_label(label: Any) -> Any:
    """Return text in Unicode normal form C, and any other label unchanged."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def is_blank(label: Any) -> bool:
    return isinstance(label, str) and not label.strip()


def unify_spellings(labels: Iterable[Any], known: Iterable[Any] = ()) -> dict[Any, Any]:
    """Return a replacement for each label that is canonically equivalent to a different one.

    A `known` label is kept, and replaces its equivalents. Otherwise the normal form does. A label
    with one spelling keeps it, so that predicted classes compare equal to the caller's data.
    """
    known = list(known)
    verbatim, preferred = set(known), {normalize_label(label): label for label in known}
    spellings: dict[str, set[str]] = {}
    for label in labels:
        if isinstance(label, str) and label not in verbatim:
            spellings.setdefault(normalize_label(label), set()).add(label)
    return {
        label: preferred.get(normalized, normalized)
        for normalized, group in spellings.items()
        if normalized in preferred or len(group) > 1
        for label in group
    }


def build_label_array(labels: Iterable[Any]) -> np.ndarray:
    """Like `np.array`, but integers that fit no single integer type stay Python objects."""
    labels = list(labels)
    array = np.array(labels)
    if array.dtype.kind == "f" and labels and all(isinstance(label, int) for label in labels):
        return np.array(labels, object)
    return array


def as_labels(
    name: str, labels: Any, weights: Array, known: Iterable[Any] = (), first: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return concrete labels as a vector of one type, and a mask of the rows of positive weight.

    Blank text is missing, and canonically equivalent text is one label, unless it is `known`.
    `first` is the index of the first row, for errors.
    """
    labels = preserve_integers(labels)
    if np.ma.is_masked(labels):
        labels = labels.astype(float if labels.dtype.kind in "biuf" else object).filled(np.nan)
    array = on_host(labels).ravel()
    if isinstance(labels, list | tuple) and array.dtype.kind == "U":
        array = np.array(labels, object).ravel()  # NumPy would turn a NaN among text into "nan"
    counted = np.ones(len(array), bool) if is_traced(weights) else on_host(weights) > 0
    if array.dtype.kind in "OUT" and len(array):
        array = _convert_objects(name, array, counted, list(known), first)
    return array, counted


def _convert_objects(
    name: str, labels: np.ndarray, counted: np.ndarray, known: list[Any], first: int
) -> np.ndarray:
    """Return text or Python objects as an array of one type, with uncounted rows filled in."""

    def is_missing(label: Any) -> bool:
        return _is_missing(label) or (is_blank(label) and label not in known)

    values = np.where(counted, labels, labels[[np.argmax(counted)]]).tolist()
    distinct = set(values)
    if counted.any() and any(map(is_missing, distinct)):
        row = next(int(row) for row in np.flatnonzero(counted) if is_missing(values[row]))
        raise InputError(
            Message(
                Parameter(name),
                " is missing in row ",
                Row(first + row),
                ". Drop the row, or give it weight 0.",
            )
        )
    if len({isinstance(value, str) for value in distinct}) > 1:
        raise InputError(
            Message(Parameter(name), " mixes text with other values; give all labels one type.")
        )
    if replacements := unify_spellings(distinct, known):
        values = [replacements.get(value, value) for value in values]
    return build_label_array(values)


def _is_missing(value: Any) -> bool:
    # pandas' NA compares as NA, which is neither true nor false.
    return value is None or not isinstance(value == value, bool | np.bool_) or value != value
