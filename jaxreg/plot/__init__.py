"""Plots, with matplotlib. Each draws on the given axes, or on new ones, and returns them."""

from jaxreg.plot.fits import calibration, coefficients, convergence, fit, residuals
from jaxreg.plot.sweeps import l_curve, path, scores

__all__ = [
    "calibration",
    "coefficients",
    "convergence",
    "fit",
    "l_curve",
    "path",
    "residuals",
    "scores",
]
