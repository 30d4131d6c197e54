"""What the plots share."""

from typing import Any

import numpy as np

GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": ":", "linewidth": 1, "zorder": 1}


def new_axes(*grid: int, size: tuple[float, float] = (6.4, 4.4)) -> Any:
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("jaxreg.plot needs matplotlib; install it with pip.") from error
    return pyplot.subplots(*grid, figsize=size, layout="constrained")[1]


def literal(name: str) -> str:
    return name.replace("$", r"\$")  # or matplotlib would read mathematics


def of_target(array: Any, target: int | None, has_targets: bool, axis: int = -1) -> np.ndarray:
    if has_targets and target is None:
        raise ValueError("This plot shows one target or class; pass its position as target.")
    return np.take(array, target, axis) if has_targets and target is not None else np.asarray(array)


def one_target(has_targets: bool) -> None:
    if has_targets:
        raise ValueError("This plot shows one target, or two classes; fit those alone.")
