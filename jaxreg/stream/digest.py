"""Any number of rows in p × p numbers, and from those a few rows with the same least squares."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import lapack, solve_triangular

from jaxreg import design, host
from jaxreg.stream.source import Block

# Up to here, in the 1-norm, a block's Gram matrix keeps about 12 digits; beyond, it takes QR.
_MAX_CONDITION = 2e4


@dataclass(frozen=True)
class Digest:
    """Of rows of total `weight`, with shares W of it, and with X and y centred: √W X = Q `upper`.

    Attributes:
        origin, mean: (p + targets,) They sum to the means of [X, y], with twice the digits.
        cross: (p, targets) Qᵀ √W y.
        squares: (targets,) The squared length of the rest of √W y.
    """

    weight: float
    origin: np.ndarray
    mean: np.ndarray
    upper: np.ndarray
    cross: np.ndarray
    squares: np.ndarray

    def __add__(self, other: Digest) -> Digest:
        weight, p = self.weight + other.weight, len(self.upper)
        own, new = self.weight / weight, other.weight / weight
        gap = (other.origin - self.origin) + (other.mean - self.mean)
        between = np.sqrt(own * new) * gap[None]
        upper, cross, rest = host.fold_factor(
            np.sqrt(own) * self.upper,
            np.sqrt(own) * self.cross,
            np.concatenate([np.sqrt(new) * other.upper, between[:, :p]]),
            np.concatenate([np.sqrt(new) * other.cross, between[:, p:]]),
        )
        squares = own * self.squares + new * other.squares + np.square(rest).sum(0)
        # The origin follows the mean, so that what is left beside it stays small.
        heavier, move = (self, new * gap) if own >= new else (other, -own * gap)
        origin = heavier.origin + (heavier.mean + move)
        mean = (heavier.origin - origin) + (heavier.mean + move)
        return Digest(weight, origin, mean, upper, cross, squares)

    def __radd__(self, nothing: None) -> Digest:
        return self

    def stand_ins(self, origin: np.ndarray) -> Block:
        """2 (p + 1) rows of [X, y] − `origin`, with the weight and the moments of the real ones."""
        p = len(self.upper)
        last = np.r_[np.zeros(p), np.sqrt(self.squares)]
        spread = np.sqrt(p + 1) * np.vstack([np.hstack([self.upper, self.cross]), last])
        rows = (self.origin - origin + self.mean) + np.concatenate([spread, -spread])
        return Block(rows[:, :p], rows[:, p:], np.full(len(rows), self.weight / len(rows)))


def digest(block: Block) -> Digest:
    """NaN or infinity in the rows that count shows in the result's mean."""
    X, weight = block.X, block.weights.sum()
    shares = block.weights / weight
    y_origin = block.y[np.argmax(shares)]
    y_origin = y_origin + np.einsum("i,ij->j", shares, block.y - y_origin)
    y = np.where(shares[:, None] > 0, block.y - y_origin, 0)
    moments = design.moments(X, shares, y)
    y -= moments.y_mean
    found = _from_gram(X, shares, y, moments)
    found = found or host.factor(X, shares, moments.shift, moments.mean, y)
    means = np.r_[moments.shift, y_origin], np.r_[moments.mean, moments.y_mean]
    return Digest(weight, *means, *found)


def _from_gram(
    X: np.ndarray, shares: np.ndarray, y: np.ndarray, moments: design.Moments
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """What `host.factor` gives, in a third of the time; None if it would have fewer digits."""
    if moments.gram is None or moments.cross is None or not X.shape[1]:
        return None
    mean, is_flat = moments.mean, moments.squares == 0
    if is_flat.any() and (X[:, is_flat] != moments.shift[is_flat])[shares > 0].any():
        return None  # the squares have underflowed
    spread = np.sqrt(moments.variance) + is_flat
    gram = (moments.gram - np.outer(mean, mean)) / np.outer(spread, spread) + np.diag(is_flat)
    upper, failure = lapack.dpotrf(gram)
    if failure or not _MAX_CONDITION * lapack.dpocon(upper, np.abs(gram).sum(0).max())[0] > 1:
        return None
    products = (moments.cross - np.outer(moments.y_mean, mean)).T / spread[:, None]
    cross = solve_triangular(upper, products, trans="T", check_finite=False)
    total = np.einsum("i,ij,ij->j", shares, y, y)
    squares = total - np.square(cross).sum(0)
    if (squares < 1e-3 * total).any():  # the subtraction has cost too many digits
        coef = solve_triangular(upper, cross) / spread[:, None]
        fitted = host.project(X, shares, moments.shift, np.vstack([-mean @ coef, coef]), X.dtype)
        squares = np.einsum("i,ij->j", shares, np.square(y - fitted))
    return upper * (spread * ~is_flat), cross, squares
