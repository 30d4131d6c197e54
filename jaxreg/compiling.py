"""A stage of a fit runs directly in NumPy if it can, and is compiled by JAX otherwise."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxreg.backend.modes import check_xla_usable, is_host_array, is_tracing, suspend_tracing
from jaxreg.backend.xp import HOST_TYPES, canonicalize
from jaxreg.tracing import is_staging, is_traced, namespace


def _to_numpy(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def _canonicalize_tree[T](tree: T) -> T:
    return jax.tree.map(lambda a: canonicalize(a) if hasattr(a, "dtype") else a, tree)


def run_compiled(stage: Callable[..., Any], *args: Any) -> Any:
    """Compile a stage even on a CPU, and return NumPy arrays there."""
    if is_tracing() or namespace(args) is not np:
        return stage(*args)
    check_xla_usable()
    return jax.device_get(stage.compiled(*args))  # type: ignore[attr-defined]


def jit[**P, T](*static_argnums: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator for a stage whose arguments at these positions are static.

    The stage is compiled if an argument is traced, on an accelerator, or sharded.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        compiled = jax.jit(function, static_argnums=static_argnums)

        def run_directly(*args: Any, **kwargs: Any) -> T:
            if jax.enable_x64.value:
                return function(*args, **kwargs)
            args, kwargs = _canonicalize_tree((args, kwargs))  # NumPy promotes more than JAX does
            return _canonicalize_tree(function(*args, **kwargs))

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            leaves = jax.tree_util.tree_leaves((args, kwargs))
            is_numpy = HOST_TYPES.issuperset(map(type, leaves))
            if is_numpy and not is_tracing():
                return run_directly(*args, **kwargs)
            arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
            if all(map(is_host_array, arrays)):
                args, kwargs = jax.tree.map(_to_numpy, (args, kwargs)) if arrays else (args, kwargs)
                with suspend_tracing(), np.errstate(all="ignore"):
                    return run_directly(*args, **kwargs)
            check_xla_usable()
            if is_traced(arrays) or is_staging():
                return compiled(*args, **kwargs)
            with suspend_tracing():  # a bare `grad` or `vmap` need not compile it again
                return compiled(*args, **kwargs)

        call.compiled = compiled  # type: ignore[attr-defined]
        return call

    return decorate
