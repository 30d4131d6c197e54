"""Labels as numbers, before all the classes have been seen."""

from typing import Any

import numpy as np

from jaxreg.bad_data import refuse_bad_values
from jaxreg.frames import get_categories
from jaxreg.labels import MAX_CLASSES, Labels, as_labels, encode, order_classes
from jaxreg.status import InputError


class Codes:
    """A proportion, 0 or 1 stands for itself. Other labels are numbered as they are first seen."""

    def __init__(self, classes: Any) -> None:
        self._classes = classes
        self._codes: dict[Any, float] = {}
        self._weights: dict[Any, float] = {}
        self._categories: list[Any] | None = None
        self._is_closed = False

    def number(self, y: Any, weights: np.ndarray, first: int) -> np.ndarray:
        """(n,) The codes of one batch, whose `first` row has that number."""
        if self._classes is None and (categories := get_categories(y)) is not None:
            self._merge_categories(categories)
        known = self._codes if self._classes is None else np.ravel(self._classes).tolist()
        y, counted = as_labels("y", y, weights, known, first)
        found, index = np.unique(y[counted], return_inverse=True)
        codes = np.zeros(len(y))
        if y.dtype.kind == "f":
            if not np.isfinite(found).all():
                refuse_bad_values({"y": y}, weights, first=first)
            if ((found % 1 != 0) & (found > 0) & (found < 1)).any() and self._may_be_proportions:
                encode(y, self._classes, weights, first)  # to refuse what is no proportion
                shares = np.array([1 - y[counted], y[counted]]) @ weights[counted]
                self._tally([0.0, 1.0, 0.5], [*shares, 0])
                return np.where(counted, y, codes)
        if not self._is_closed and not self._codes.keys() >= set(found.tolist()):
            encode(y, self._classes, weights, first)  # to refuse a label while its row is known
        codes[counted] = self._tally(found.tolist(), np.bincount(index, weights[counted]))[index]
        return codes

    def _merge_categories(self, categories: list[Any]) -> None:
        """Record the declared order. Batches whose categories are all sorted may differ in them."""
        known = self._categories or []
        if categories == known:
            return
        shorter, longer = sorted((known, categories), key=len)
        subset = set(shorter)
        if [category for category in longer if category in subset] == shorter:
            self._categories = longer
        elif all(labels == sorted(labels) for labels in (known, categories)):
            self._categories = sorted({*known, *categories})
        else:
            raise InputError(
                f"y has the categories {categories[:8]}, but earlier batches have {known[:8]}. "
                "Declare one order in every batch, or pass classes.",
                parameter="y",
            )

    @property
    def _may_be_proportions(self) -> bool:
        return self._classes is None or np.ravel(self._classes).tolist() == [0, 1]

    def _tally(self, labels: list[Any], weights: Any) -> np.ndarray:
        if not self._is_closed:
            for label, weight in zip(labels, weights, strict=True):
                self._codes.setdefault(label, label if label in (0, 1) else 2 + len(self._codes))
                self._weights[label] = self._weights.get(label, 0) + weight
            if len(self._codes) > MAX_CLASSES:
                self.close()
        return np.array([self._codes.get(label, -1) for label in labels], float)

    def close(self) -> tuple[Labels, np.ndarray]:
        """After the first pass: the classes, and the mean of y as `encoded` gives it."""
        labels = list(self._codes)
        if 0.5 in labels and self._may_be_proportions and set(labels) != {0, 0.5, 1}:
            raise ValueError("y holds proportions in some batches, and labels in others.")
        weights = np.array(list(self._weights.values()))
        classes = self._classes
        if self._categories is not None:
            classes = order_classes(labels, self._categories)
        table, found = encode(np.array(labels, object), classes, np.ones(len(labels)))
        order = np.argsort(list(self._codes.values()))
        self._known, self._table = np.sort(list(self._codes.values())), table[order]
        self._is_closed = True
        return found, np.atleast_1d(weights @ table / weights.sum())

    def encoded(self, codes: np.ndarray) -> np.ndarray:
        """(n, 1) The share of the second class, or (n, classes) one-hot rows."""
        rows = self._table[np.searchsorted(self._known, codes[:, 0]).clip(max=len(self._known) - 1)]
        return np.where(codes % 1 != 0, codes, rows.reshape(len(codes), -1))
