"""Groups of rows that may be correlated, from labels of any type."""

from itertools import combinations
from typing import Any

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.tracing import Array, is_traced, pytree, static


@pytree
class Clusters:
    """`index` (n,) is each row's cluster, below `size`. Some clusters may be empty."""

    index: Array
    size: int = static()

    def sum(self, rows: Array) -> Array:
        return xp.sum_segments(rows, self.index, self.size)

    def are_counted(self, weights: Array) -> Array:
        """Which clusters hold a row of positive weight."""
        return self.sum((weights > 0).astype(np.int32)) > 0


@pytree
class Clustering:
    """k cluster variables, as the terms of the inclusion-exclusion sum of a multiway covariance.

    Attributes:
        partitions: The intersection of each nonempty subset of the variables. The first k are the
            variables themselves.
        signs: For each partition, 1 if its subset has an odd size, else -1.
        names: For each variable, its name or None.
    """

    partitions: tuple[Clusters, ...]
    signs: tuple[int, ...] = static()
    names: tuple[str | None, ...] = static()

    def count_clusters(self, weights: Array) -> Array:
        """Return, for each variable, the number of clusters with a row of positive weight."""
        variables = self.partitions[: len(self.names)]
        return xp.stack([variable.are_counted(weights).sum() for variable in variables])


def number_clusters(labels: Any) -> Clusters:
    """Number the distinct entries of `labels` (n,), which is traced or has been validated."""
    if is_traced(labels):
        _, index = jax.numpy.unique(labels, return_inverse=True, size=len(labels))
        return Clusters(index, len(labels))
    found, index = np.unique(labels, return_inverse=True)
    return Clusters(index.astype(np.int32), len(found))


def _intersect(codes: Array) -> Clusters:
    """Return the partition whose clusters are the distinct rows of `codes` (n, m)."""
    if codes.shape[1] == 1:
        return number_clusters(codes[:, 0])
    if is_traced(codes):
        _, index = jax.numpy.unique(codes, axis=0, return_inverse=True, size=len(codes))
        return Clusters(index.reshape(-1), len(codes))
    cells = number_clusters(codes[:, 0])
    for column in codes.T[1:]:  # renumbering after each column keeps the products below n²
        cells = number_clusters(cells.index.astype(np.int64) * len(codes) + column)
    return cells


def build_clustering(codes: Array, names: tuple[str | None, ...]) -> Clustering:
    """Build the partitions from integer `codes` (n, k), each of which is below n."""
    variables = range(codes.shape[1])
    subsets = [list(subset) for size in variables for subset in combinations(variables, size + 1)]
    partitions = tuple(_intersect(codes[:, np.array(subset)]) for subset in subsets)
    return Clustering(partitions, tuple(1 if len(subset) % 2 else -1 for subset in subsets), names)
