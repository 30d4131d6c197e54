"""Fits and paths as files: a zip of JSON and NumPy arrays. `docs/saving.md` gives the format."""

import importlib
import io
import json
import os
import pathlib
import zipfile
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np

from jaxreg.families import BINOMIAL, GAUSSIAN, MULTINOMIAL, POISSON, as_family
from jaxreg.family import Family
from jaxreg.results import Fit, Path
from jaxreg.tracing import Deferred, is_traced
from jaxreg.writing import write_atomically

VERSION = 2
_MANIFEST = "model.json"
_MAX_INFLATION = 1000  # the members are stored as they are, but another tool may have packed them

# All that a file can make. A new field takes a new `VERSION`, and a default that reproduces the
# numbers of earlier files.
RECORDS = {
    "Fit": "results",
    "Path": "results",
    "Predictor": "predictor",
    "Labels": "labels",
    "Inference": "inference",
    "Covariance": "covariance",
    "Likelihood": "likelihood",
    "Ambiguity": "identification",
    "Penalty": "penalties",
    "Measured": "tradeoff",
    "Quadratic": "tradeoff",
    "Model": "formula.model",
    "Factor": "formula.factors",
}
_DEFERRED = ("inference", "tradeoff")
_FAMILIES = {family.name: family for family in (GAUSSIAN, BINOMIAL, POISSON, MULTINOMIAL)}


def record_fields(record: str) -> tuple[type, dict[str, str]]:
    """The class, and its fields by their names in a file."""
    kind = getattr(importlib.import_module(f"jaxreg.{RECORDS[record]}"), record)
    return kind, {field.name.lstrip("_"): field.name for field in fields(kind)}


def save(path: str | os.PathLike[str], fit: Fit | Path) -> None:
    """Write a fit or a path. A file that is there already stays whole until the new one is.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreg.save(f"{folder}/line.jaxreg", jaxreg.ols([0, 1, 2, 3], [1, 3, 5, 7]))
        ...     print(jaxreg.load(f"{folder}/line.jaxreg").predict([10]).round(6))
        [21.]
    """
    if not isinstance(fit, Fit | Path):
        hint = " Pass its fit or its path." * hasattr(fit, "fit")
        raise ValueError(f"save(path, fit) takes a fit or a path, not {type(fit).__name__}.{hint}")
    if is_traced(fit):
        raise ValueError("save takes a concrete result; call it outside jit, vmap and grad.")
    arrays: dict[str, np.ndarray] = {}
    manifest = {"format": "jaxreg", "version": VERSION, "result": _encode(fit, "result", arrays)}
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A `ZipInfo` has no date, so equal fits give equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, indent=1))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _encode(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    value = value.get() if isinstance(value, Deferred) else value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        arrays[f"{place}.npy"] = np.asarray(value)
        return {"array": f"{place}.npy"}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return [_encode(item, f"{place}/{index}", arrays) for index, item in enumerate(value)]
    if isinstance(value, Family):
        return {"family": value.name, "losses": None if value.is_vetted else _fingerprint(value)}
    if (record := type(value).__name__) not in RECORDS:
        raise ValueError(f"Cannot save the label {value!r}; use text, numbers or booleans.")
    return {"record": record} | {
        key: _encode(getattr(value, name), f"{place}/{key}", arrays)
        for key, name in record_fields(record)[1].items()
    }


def _fingerprint(family: Family) -> list[float | None]:
    """A user's loss is code, and is not saved. Its values at a few points tell it from others."""
    with jax.enable_x64(True):
        eta, y = np.array([[-1.3, 0.4, 0.7, 2.9, 40], [1, 0, 0.5, 7, 1]])
        losses = np.asarray(family.value(np.asarray(eta), y))
    return [float(loss) if np.isfinite(loss) else None for loss in losses]


class _FamilyError(ValueError):
    """The fault is in the call, not in the file."""


def load(path: str | os.PathLike[str], *, family: Any = None) -> Any:
    """Read what `save` wrote, with NumPy arrays. No code in the file is run.

    Args:
        family: If the fit had a family of your own, that family again.

    Raises:
        ValueError: The file is damaged, or of another kind, or from a newer jaxreg.
    """
    content, family = pathlib.Path(path).read_bytes(), family and as_family(family, GAUSSIAN)
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(member.file_size for member in archive.filelist) > _MAX_INFLATION * len(content):
            raise ValueError("it unpacks to far more than its size")
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] != "jaxreg" or not manifest["version"] >= 1:
            raise ValueError("its format is unknown")
        if manifest["version"] <= VERSION:
            reader = _Reader(archive, family, manifest["version"])
            return _checked(reader.decode(manifest["result"]))
    except _FamilyError, ModuleNotFoundError:
        raise
    except Exception as error:  # zipfile alone raises half a dozen kinds for damaged bytes
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"{os.fspath(path)} is damaged, or is not a file of jaxreg.save: {cause}."
        ) from error
    raise ValueError(
        f"{os.fspath(path)} has format version {manifest['version']}, from a newer jaxreg; "
        f"this one reads up to version {VERSION}. Upgrade jaxreg."
    )


@dataclass(frozen=True)
class _Reader:
    archive: zipfile.ZipFile
    family: Family | None
    version: int

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        if "record" in node:
            kind, names = record_fields(node["record"])
            keys = [key for key in names if key in node or self.version == VERSION]
            values = {key: self.decode(node[key]) for key in keys}
            values |= {key: Deferred(values[key]) for key in _DEFERRED if values.get(key)}
            return kind(**{names[key]: value for key, value in values.items()})
        if "family" in node:
            return self._family(node["family"], node["losses"])
        # Reading the whole member checks its CRC.
        array = np.load(io.BytesIO(self.archive.read(node["array"])), allow_pickle=False)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{node['array']} does not hold numbers")
        return array[()]

    def _family(self, name: str, losses: list[float | None] | None) -> Family:
        if losses is None:
            if self.family not in (None, _FAMILIES[name]):
                raise _FamilyError(f"The saved fit is {name}; leave family out.")
            return _FAMILIES[name]
        if self.family is None:
            raise _FamilyError(
                f"The fit has a family of your own{f', {name!r}' * bool(name)}, which is code and "
                "was not saved. Pass it again: jaxreg.load(path, family=…)."
            )
        found, saved = (np.array(values, float) for values in (_fingerprint(self.family), losses))
        if not np.allclose(found, saved, rtol=1e-6, atol=1e-12, equal_nan=True):
            raise _FamilyError("family has another loss than the one that was fitted.")
        return self.family


def _checked(result: Any) -> Fit | Path:
    """The CRCs catch damage. This catches a file whose parts do not belong together."""
    if not isinstance(result, Fit | Path):
        raise ValueError("it holds no fit or path")
    predictor, lanes = result._predictor, np.shape(result.status)
    p, targets = predictor.centre.shape[-1], np.shape(result._level)[len(lanes) :]
    shapes = np.shape(result.coef), np.shape(result.intercept), len(result.terms), len(targets)
    if shapes != (
        (*lanes, p, *targets),
        lanes + targets,
        p + predictor.has_intercept,
        predictor.has_targets,
    ):
        raise ValueError("its arrays do not fit together")
    if predictor.formula is not None:
        predictor.formula.check()
    return result
