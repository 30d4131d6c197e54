"""Splits of the rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.labels import as_labels
from jaxreg.messages import Message, Parameter
from jaxreg.options import CVOptions
from jaxreg.problem import Problem
from jaxreg.selection.cluster_splits import get_cluster_codes, split_clusters
from jaxreg.sharding import readable
from jaxreg.status import InputError
from jaxreg.tracing import Array, is_traced, namespace, pytree


@pytree
class Fold:
    """Attributes:
    train: (n,) How often each row is in the training set.
    test: (m,) The held-out rows. Folds that are stacked are padded to one size.
    is_real: (m,) False in the padding.
    """

    train: Array
    test: Array
    is_real: Array

    def times_tested(self) -> Array:
        """(n,) As `train`."""
        n = len(self.train)
        places = namespace(self).where(self.is_real, self.test, n)
        counts = jnp.bincount(places, length=n) if is_traced(self) else np.bincount(places, None, n)
        return counts[:n].astype(np.int32)


def without_row(n: int, row: Array) -> Fold:
    xp = jnp if is_traced(row) else np
    return Fold(xp.arange(n) != row, xp.reshape(row, (1,)), np.ones(1, bool))


def as_seed(options: CVOptions) -> int | None:
    seed = options.get("seed", 0)
    if not (seed is None or (isinstance(seed, Integral) and seed >= 0)):
        advice = f" is {seed!r}; pass a whole number from 0 up, or None."
        raise InputError(Message(Parameter("seed"), advice))
    if seed is None and jax.process_count() > 1:
        raise ValueError("seed is None, so the processes would deal other folds; pass a number.")
    return seed


def make_folds(cv: Any, problem: Problem, options: CVOptions) -> Iterable[Fold]:
    """`cv` is a number of folds, a scikit-learn splitter, or pairs of training and test rows."""
    if problem.family.is_quadratic and isinstance(cv, Integral):  # then y has no say
        problem = replace(problem, y=np.zeros((len(problem.y), 1)))
    problem = replace(problem, **readable({"y": problem.y, "weights": problem.weights}))
    codes = get_cluster_codes(options, problem.weights)
    if isinstance(cv, Integral) and codes is not None:
        return _make_cluster_folds(int(cv), codes, problem, as_seed(options))
    if isinstance(cv, Integral):
        return _shuffled(int(cv), problem, as_seed(options))
    groups = options.get("cv_groups")
    n = len(problem.y)
    if groups is not None and np.shape(groups) != (n,):
        raise ValueError(
            f"cv_groups has shape {np.shape(groups)}; pass one label for each of {n} rows."
        )
    if hasattr(cv, "split"):
        is_one_way = codes is not None and codes.shape[1] == 1 and not is_traced(codes)
        if groups is None and codes is not None and is_one_way and _accepts_groups(cv):
            groups = codes[:, 0]
        elif groups is not None:
            # A splitter converts nullable integers to float64, and rejects NaN in a dropped row.
            groups, is_counted = as_labels("cv_groups", groups, problem.weights)
            if groups.dtype.kind == "f":
                groups = np.where(np.isnan(groups) & ~is_counted, groups[is_counted][0], groups)
        cv = _split(cv, n, None if is_traced(problem.y) else _labels(np, problem), groups)
    return _listed(cv, n)


def _accepts_groups(splitter: Any) -> bool:
    """scikit-learn's splitters declare whether they use `groups`, and warn of unused ones."""
    if not hasattr(splitter, "get_metadata_routing"):
        return True
    return bool(splitter.get_metadata_routing().consumes("split", ["groups"]))


def _make_cluster_folds(
    part_count: int, codes: Array, problem: Problem, seed: int | None
) -> Iterable[Fold]:
    if part_count < 2:
        raise InputError(Message(Parameter("cv"), f" is {part_count}; pass at least 2 folds."))
    xp = jnp if is_traced(codes, problem.y, problem.weights) else np
    n, is_counted = len(codes), xp.asarray(problem.weights) > 0
    masks = split_clusters(part_count, codes, is_counted, _strata(xp, problem, is_counted), seed)
    if xp is np:
        return _listed(masks, n)
    return (Fold(train, jnp.arange(n), test) for train, test in masks)


def _labels(xp: Any, problem: Problem) -> Array:
    """y as a splitter expects it."""
    y = xp.asarray(problem.y)
    if problem.classes > 1:
        return y.argmax(axis=1)
    if problem.family.has_classes:
        return y[:, 0] > 0.5
    return y[:, 0] if y.shape[1] == 1 else y


def _strata(xp: Any, problem: Problem, is_counted: Array) -> Array:
    """The classes or proportions; for other likelihoods, y if it is binary."""
    if problem.classes > 1:
        return _labels(xp, problem)
    y = xp.where(is_counted, xp.asarray(problem.y)[:, 0], 0)
    is_binary = ((y == 0) | (xp.abs(y) == 1)).all() & (not problem.family.is_quadratic)
    return xp.where(problem.family.has_classes | is_binary, y, 0)


def _split(splitter: Any, n: int, labels: Any, groups: Any) -> Iterator[Any]:
    try:
        yield from splitter.split(np.empty((n, 1)), labels, groups)
    except ValueError as error:
        hint = " Pass them as cv_groups." * (groups is None and "groups" in str(error))
        raise ValueError(f"cv could not split the rows: {error}{hint}") from error


def _shuffled(count: int, problem: Problem, seed: Any) -> Iterator[Fold]:
    """Deals the rows out in random order, one class after the other. Weights of 0 come last."""
    xp = jnp if is_traced(problem.y, problem.weights) else np
    n, is_counted = len(problem.y), xp.asarray(problem.weights) > 0
    limit = n if is_traced(is_counted) else is_counted.sum()
    if not 2 <= count <= limit:
        advice = f" is {count}; pass from 2 folds up to the number of rows, {limit}."
        raise InputError(Message(Parameter("cv"), advice))
    # Keys go to the counted rows only, so that a weight of 0 equals deleting the row.
    keys = xp.asarray(np.random.default_rng(seed).random(n, np.float32))[xp.cumsum(is_counted) - 1]
    order = xp.lexsort((keys, _strata(xp, problem, is_counted), ~is_counted))
    dealt = xp.argsort(order) % count
    for fold in range(count):
        places = fold + count * np.arange(-(-n // count))
        yield Fold(dealt != fold, order[places.clip(max=n - 1)], places < n)


def _listed(pairs: Iterable[Any], n: int) -> Iterator[Fold]:
    rows, number = np.arange(n), -1
    for number, pair in enumerate(pairs):
        if np.isscalar(pair) or getattr(pair, "ndim", None) == 0:
            raise InputError(
                Message(Parameter("cv"), " is a vector of fold ids, but it takes pairs of ")
                + "training and test rows. Pass sklearn.model_selection.PredefinedSplit(fold_ids), "
                "or [(fold_ids != i, fold_ids == i) for i in np.unique(fold_ids)]."
            )
        try:
            train, test = (rows[np.asarray(part)] if len(part) else rows[:0] for part in pair)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"Fold {number} of cv is not a pair of training and test rows, each below {n}."
            ) from error
        if not (len(train) and len(test)):
            raise ValueError(
                f"Fold {number} of cv has no {'test' if len(train) else 'training'} rows."
            )
        yield Fold(np.bincount(train, minlength=n), test, np.ones(len(test), bool))
    if number < 0:
        raise ValueError("cv gave no folds.")


def padded_fold(fold: Fold, size: int) -> Fold:
    if size == len(fold.test):
        return fold
    padding = (0, size - len(fold.test))
    return Fold(fold.train, np.pad(fold.test, padding, "edge"), np.pad(fold.is_real, padding))


def stack(folds: Iterable[Fold]) -> Fold:
    """With a leading axis for the folds."""
    folds = list(folds)
    size = max(len(fold.test) for fold in folds)
    return jax.tree.map(
        lambda *parts: jnp.stack(parts), *(padded_fold(fold, size) for fold in folds)
    )
