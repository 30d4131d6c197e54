"""Training and test masks that hold out whole clusters."""

from collections.abc import Iterator
from itertools import permutations, product
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.inputs import encode_cluster_labels
from jaxreg.messages import Message, Parameter
from jaxreg.options import CVOptions
from jaxreg.sharding import readable
from jaxreg.status import InputError
from jaxreg.tracing import Array, detach, is_traced

# By the number of cluster variables. Each is split into this many parts, and the folds are all
# combinations of parts.
_DEFAULT_PART_COUNTS = {1: 5, 2: 5, 3: 3}


def get_cluster_codes(options: CVOptions, weights: Array) -> Array | None:
    """Return the codes (n, k) of the cluster variables that constrain the folds, or None.

    A variable that is nested in another adds no constraint, nor does one with a label per row.
    """
    if options.get("clusters") is None:
        return None
    weights = readable(detach(weights))
    codes = encode_cluster_labels(options["clusters"], weights)
    if is_traced(codes):
        return codes
    codes = np.asarray(codes)
    counted = codes if is_traced(weights) else codes[np.asarray(weights) > 0]
    sizes = [len(np.unique(column)) for column in counted.T]
    kept = [variable for variable, size in enumerate(sizes) if size < len(counted)]
    for fine, coarse in permutations(tuple(kept), 2):
        is_nested = len(np.unique(counted[:, [fine, coarse]], axis=0)) == sizes[fine]
        if is_nested and fine in kept and coarse in kept:
            kept.remove(fine)
    return codes[:, kept] if kept else None


def resolve_cluster_cv(cv: Any, codes: Array, weights: Array, leave_one_out: str) -> Any:
    """Replace the default `cv` or `leave_one_out`, the family's name for it, by a fold count."""
    cluster_count = None
    if not is_traced(codes):
        weights = readable(detach(weights))
        counted = codes if is_traced(weights) else codes[np.asarray(weights) > 0]
        cluster_count = min(len(np.unique(column)) for column in counted.T)
    if cv is None:
        default = _DEFAULT_PART_COUNTS.get(codes.shape[1], 2)
        return min(default, cluster_count or default)
    if isinstance(cv, Integral) and cluster_count and not 2 <= int(cv) <= cluster_count:
        advice = f" is {cv}; pass from 2 folds up to the number of clusters, {cluster_count}."
        raise InputError(Message(Parameter("cv"), advice))
    if not (isinstance(cv, str) and cv in (leave_one_out, "gcv", "evidence")):
        return cv
    if cv == leave_one_out and cluster_count and codes.shape[1] == 1:
        return cluster_count
    cause = " treats the rows as independent, which contradicts "
    if cv == leave_one_out:
        cause = " leaves out one cluster at a time, which requires one concrete variable as "
    raise InputError(
        Message(Parameter("cv", repr(cv)), cause, Parameter("clusters"), ". Use folds, such as ")
        + Message(Parameter("cv", "5"), ".")
    )


def split_clusters(
    part_count: int, codes: Array, is_counted: Array, strata: Array, seed: int | None
) -> Iterator[tuple[Array, Array]]:
    """Yield masks (n,) of training and test rows that share no cluster of any variable.

    Every row is tested once. With several variables, a row that shares only some of its parts with
    the test rows is in neither set.
    """
    xp = jnp if is_traced(codes, is_counted, strata) else np
    generator, rarity = np.random.default_rng(seed), _rank_strata(xp, strata, is_counted)
    parts = xp.stack(
        [_assign_parts(xp, column, is_counted, rarity, generator) for column in codes.T], axis=1
    )
    for combination in product(range(part_count), repeat=codes.shape[1]):
        is_shared = parts % part_count == np.array(combination)[None]
        train, test = ~is_shared.any(axis=1), is_shared.all(axis=1) & is_counted
        if xp is jnp or test.any():
            yield train, test


def _rank_strata(xp: Any, strata: Array, is_counted: Array) -> Array:
    """(n,) A rank for each row's stratum, lowest for the rarest."""
    strata = xp.where(is_counted, strata, np.inf)
    start, stop = (xp.searchsorted(xp.sort(strata), strata, side) for side in ("left", "right"))
    return xp.argsort(xp.lexsort((start, stop - start)))[xp.argsort(strata)[start]]


def _assign_parts(
    xp: Any, codes: Array, is_counted: Array, rarity: Array, generator: np.random.Generator
) -> Array:
    """(n,) The position of each row's cluster in a random order, stratified by its rarest class."""
    size = len(codes)
    rarity = xp.where(is_counted, rarity, size)
    if xp is np:
        cluster_rarity: Array = np.full(size, size)
        np.minimum.at(cluster_rarity, codes, rarity)
    else:
        cluster_rarity = jax.ops.segment_min(rarity, codes, size)
    # Keys go to the counted clusters only, so that a weight of 0 equals deleting the row.
    keys = xp.asarray(generator.spawn(1)[0].random(size, np.float32))
    keys = keys[xp.cumsum(cluster_rarity < size) - 1]
    return xp.argsort(xp.lexsort((keys, cluster_rarity)))[codes]
