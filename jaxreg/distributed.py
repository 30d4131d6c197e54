"""From the rows that each process holds to arrays that span them all."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.frames import check_indexes
from jaxreg.inputs import as_weights
from jaxreg.precision import as_numbers, working_dtype
from jaxreg.status import InputError


def shard_rows(*arrays: Any, weights: Any = None) -> tuple[jax.Array, ...]:
    """Spread this process's rows over its devices, as its part of arrays that span all processes.

    Every process must make the call. Their numbers of rows may differ, or be 0: rows of weight 0
    pad the devices, so pass the weights on to the fit. y is NaN in those rows, which makes a fit
    without the weights fail. The arrays have JAX's precision.

    Args:
        arrays: X, y, and any others with an entry for each row, such as an offset. Labels must be
            numbers.
        weights: Of this process's rows.

    Returns:
        The arrays, and then the weights.

    Examples:
        >>> X, y, weights = jaxreg.shard_rows([[0], [1], [2], [3]], [1, 3, 5, 7])
        >>> print(jaxreg.ridge(X, y, 5.0, weights=weights).coef.round(3))
        [1.]
    """
    local: list[np.ndarray] = []
    fault = None
    try:
        local = _checked(arrays, weights)
    except ValueError as error:  # the others must hear of it, or they would wait for ever
        fault = error
    layout = hash(tuple(array.shape[1:] for array in local)) % 2**31
    rows = -1 if fault else -(-len(local[0]) // jax.local_device_count())
    each = multihost_utils.process_allgather(np.array([rows, layout], np.int32))
    if fault:
        raise fault
    if (is_unlike := (each[:, 0] < 0) | (each[:, 1] != layout)).any():
        raise InputError(
            f"Process {is_unlike.argmax()} has bad arrays, or their columns are not those of "
            f"process {jax.process_index()}; give all the same columns."
        )
    size = max(int(each[:, 0].max()), 1)
    sharding = NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))

    def shard_array(array: np.ndarray, padding: float) -> jax.Array:
        parts = []
        for index, device in enumerate(jax.local_devices()):
            own = array[index * size : (index + 1) * size]
            part = np.full((size, *array.shape[1:]), padding, working_dtype())
            part[: len(own)] = own
            parts.append(jax.device_put(part, device))
        shape = (size * jax.device_count(), *array.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    y_index = min(len(arrays) - 1, 1)
    return tuple(
        shard_array(array, np.nan if index == y_index else 0) for index, array in enumerate(local)
    )


def _checked(arrays: tuple[Any, ...], weights: Any) -> list[np.ndarray]:
    named = {f"Array {number}": array for number, array in enumerate(arrays)}
    check_indexes(**named, weights=weights)
    local = [np.asarray(as_numbers(name, array)) for name, array in named.items()]
    if len({array.shape[:1] for array in local} - {()}) != 1 or not all(a.ndim for a in local):
        shapes = [array.shape for array in local]
        raise InputError(f"The arrays have shapes {shapes}; pass X and y with equally many rows.")
    return [*local, np.asarray(as_weights(weights, len(local[0])))]
