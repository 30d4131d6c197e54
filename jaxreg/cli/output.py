"""Output files, and results as JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.results import Fit
from jaxreg.writing import resolve_target, write_atomically
lazy from jaxreg.selection.result import Selection

_STATISTICS = (
    *("params", "stderr", "statistic", "pvalue", "n", "n_dropped", "lam", "converged", "cov_type"),
    *("edf", "df_resid", "deviance", "null_deviance", "r2", "loglik", "aic", "bic"),
)


def validate_outputs(inputs: list[Path], *outputs: Path | None) -> None:
    """Raise, before any work is done, if an output cannot be written or would replace a file."""
    used = [path.resolve() for path in inputs]
    existing = [path for path in inputs if path.exists()]
    for path in filter(None, outputs):
        if path.resolve() in used or (path.exists() and any(map(path.samefile, existing))):
            raise ValueError(f"{path} is named twice, and would be overwritten; use another name.")
        used.append(resolve_target(path))


def write_text(path: Path, pieces: Iterable[str]) -> None:
    with write_atomically(path) as file:
        file.writelines(piece.encode() for piece in pieces)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    array = np.asarray(value)
    if array.dtype.kind in "fO":
        array = np.where(pd.isna(array) | np.isin(array, (np.inf, -np.inf)), None, array)  # type: ignore[call-overload]
    return array.tolist()


def to_json(value: Any) -> str:
    """Serialize arrays and dicts of them. NaN and infinity, which JSON lacks, become null."""
    return json.dumps(_to_json_value(value), allow_nan=False)


def get_fit_fields(fit: Fit, selection: Selection | None, allow_bias: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"formula": fit.formula, "terms": fit.terms}
    fields |= {name: getattr(fit, name) for name in _STATISTICS}
    fields["conf_int"] = interval = fit._compute_conf_int(allow_bias=allow_bias)
    if ratio := (fit._predictor.family.ratio or "").replace(" ", "_"):
        with np.errstate(over="ignore"):
            fields |= {ratio: np.exp(fit.params), f"{ratio}_conf_int": np.exp(interval)}
    if (pearson := fit._inferred.likelihood.pearson) is not None:
        fields["pearson_dispersion"] = pearson[0] / fit.df_resid if fit.df_resid > 0 else np.nan
    if fit.cluster_counts is not None:
        fields |= {"clusters": fit._inferred.cluster_names, "cluster_counts": fit.cluster_counts}
    if fit._has_dispersion:
        fields |= {"sigma": fit.sigma, "r2_adj": fit.r2_adj}
    if fit.classes is not None:
        fields["classes"] = fit.classes
    if selection is not None:
        for name in ("method", "scoring", "lams", "scores", "lam_1se"):
            fields[name] = getattr(selection, name)
        fields["score_stderr"] = selection.stderr
    return fields


def describe_selection(selection: Selection) -> str:
    names = {"loo": "leave-one-out", "alo": "approximate leave-one-out", "gcv": "GCV"}
    method = names.get(selection.method, selection.method)
    off_grid = ", between two points of the grid," * (selection.lam not in selection.lams)
    text = f"lam = {selection.lam:.4g}{off_grid} is best by {method}."
    if np.isfinite(selection.lam_1se):
        text += f" The largest within one standard error is {selection.lam_1se:.4g}."
    return text
