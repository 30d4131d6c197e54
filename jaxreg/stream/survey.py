"""The first pass: from batches to a small problem that the ordinary solvers take."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg.bad_data import refuse_bad_values
from jaxreg.compiling import jit
from jaxreg.families import BINOMIAL, GAUSSIAN, MULTINOMIAL
from jaxreg.frames import NamedMatrix
from jaxreg.inputs import Request, is_count_data, pose
from jaxreg.linalg import dot
from jaxreg.messages import Message, Parameter
from jaxreg.problem import Census
from jaxreg.status import FitError, InputError
from jaxreg.stream.digest import Digest, digest
from jaxreg.stream.source import Block, Source, scramble
from jaxreg.tracing import Array


@dataclass(frozen=True)
class Survey:
    """`digests` has one entry for each fold."""

    source: Source
    digests: list[Digest]
    census: Census
    has_counts: bool = True


def _deal(first: int, counted: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold. Every run of `folds` counted rows is dealt out from a random start."""
    places = (first + np.cumsum(counted) - counted).astype(np.uint64)
    key = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    size = np.uint64(folds)
    return (places + scramble(places // size ^ key) % size) % size


@jit()
def _least_loss(block: Block) -> Array:
    return dot(block.weights, BINOMIAL.least_loss(block.y[:, 0]))


def take_survey(source: Source, *, is_only_pass: bool, folds: int = 1, seed: int = 0) -> Survey:
    digests: list[Any] = [None] * folds
    count, length, least, logs, loss = 0, 0.0, np.inf, 0.0, 0.0
    has_counts = True
    for first, block in source.blocks(is_only_pass=is_only_pass):
        is_counted = block.weights > 0
        weights = block.weights[is_counted]
        own = block
        if source.codes:
            has_counts = has_counts and bool(is_count_data(block.y, block.weights, True))
            own, loss = replace(block, y=block.y[:, :0]), loss + float(_least_loss(block))
        parts = {0: own}
        if folds > 1:
            dealt = np.where(is_counted, _deal(count, is_counted, folds, seed), folds)
            taken = {int(fold): dealt == fold for fold in np.unique(dealt[is_counted])}
            parts = {fold: jax.tree.map(lambda a, r=r: a[r], own) for fold, r in taken.items()}
        with np.errstate(all="ignore"):
            for fold, part in parts.items():
                digests[fold] += digest(part)
                if not np.isfinite(digests[fold].mean.sum() + digests[fold].weight):
                    values = {"X": block.X, "y": block.y}
                    refuse_bad_values(values, block.weights, source.layout.names, first)
                    raise FitError("The batches hold numbers too large to sum; change their units.")
        top, low = weights.max(), weights.min()
        length = np.hypot(length, top * np.sqrt(np.square(weights / top).sum()))
        logs += len(weights) * np.log(top) if top == low else np.log(weights).sum()
        count, least = count + len(weights), min(least, low)
    if count < folds:
        reason = f" is {folds}; pass from 2 folds up to the number of rows, {count}."
        raise InputError(Message(Parameter("cv"), reason))
    total = sum(one.weight for one in digests)
    facts = count, (length / total) ** 2, least / total, logs, loss / total
    return Survey(source, digests, Census(*map(np.asarray, facts)), has_counts)


def joined(blocks: list[Block]) -> Block:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


def pose_survey(survey: Survey, options: Any) -> Request:
    """The problem whose rows stand in for those of the batches, fold after fold."""
    layout, codes = survey.source.layout, survey.source.codes
    origin = survey.digests[0].origin * bool(options.get("intercept", True))
    rows = joined([one.stand_ins(origin) for one in survey.digests])
    X, n = NamedMatrix(rows.X, layout.names, layout.formula), len(rows.X)
    options = options | {"weights": rows.weights}
    if codes is None:
        request = pose(GAUSSIAN, X, rows.y.reshape(n, *layout.targets), options)
        request = replace(request, y_origin=origin[layout.columns :])
        problem = request.problem
    else:
        labels, mean = codes.close()
        request = pose(MULTINOMIAL, X, np.zeros(n, int), options, range(max(len(mean), 2)))
        request = replace(request, labels=labels)
        problem = replace(request.problem, y=np.tile(mean, (n, 1)))
    origin, init = origin[: layout.columns], problem.init
    if init is not None:
        init = np.column_stack([init[:, 0] + init[:, 1:] @ origin - request.y_origin, init[:, 1:]])
    problem = replace(problem, origin=origin, init=init, census=survey.census)
    known: Any = {"has_weights": layout.has_weights, "responses": layout.responses}
    return replace(request, problem=problem, **known)
